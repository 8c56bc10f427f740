// Operators on sparse COO tensors, which are two dense ones: indices and values.
//
// Those that compute make the host wait, because the size of a sparse result depends on values. Many do on a GPU too.

#include <set>

#include "aten/operators.h"

namespace sim::aten {
namespace {

using at::Tensor;

// Their CPU kernels only arrange the two dense tensors, or call dense operators on them.
const std::set<std::string> kDeviceAgnostic = {"aten::_coalesced_",
                                               "aten::_nnz",
                                               "aten::_sparse_coo_tensor_with_dims",
                                               "aten::_sparse_coo_tensor_with_dims_and_tensors",
                                               "aten::clone",
                                               "aten::copy_",
                                               "aten::copy_sparse_to_sparse_",
                                               "aten::dense_dim",
                                               "aten::empty",
                                               "aten::empty_like",
                                               "aten::is_coalesced",
                                               "aten::resize_as_sparse_",
                                               "aten::sparse_dim",
                                               "aten::sparse_resize_",
                                               "aten::sparse_resize_and_clear_",
                                               "aten::zero_"};

}  // namespace

void run_sparse(const c10::OperatorHandle& op, Values* stack) {
  if (returns_view(op.schema()) || kDeviceAgnostic.contains(op.schema().name())) {
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
  }
  run_on_host(op, stack);
}

void run_on_host(const c10::OperatorHandle& op, Values* stack) {
  const c10::FunctionSchema& schema = op.schema();
  Values arguments = torch::jit::pop(*stack, schema.arguments().size());
  Values on_host = map_tensors(arguments, [](const Tensor& tensor) { return tensor.cpu(); });
  Values results = on_host;
  op.callBoxed(&results);

  for (size_t index = 0; index < arguments.size(); index++) {
    if (!is_written(schema.arguments()[index])) continue;
    const Tensor& changed = on_host[index].toTensor();
    const Tensor& target = arguments[index].toTensor();
    if (!target.is_sparse()) target.resize_(changed.sizes());
    target.copy_(changed.to(target.device()));
  }
  for (size_t index = 0; index < results.size(); index++) {
    const c10::Argument& result = schema.returns()[index];
    stack->push_back(is_alias(result)
                         ? argument_behind(result, schema, arguments)
                         : map_tensors(results[index], [](const Tensor& made) { return made.to(at::kCUDA); }));
  }
}

}  // namespace sim::aten
