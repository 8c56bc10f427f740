// The functions of libcudart that capture and replay graphs.

#include "cudart/calls.h"
#include "driver/records.h"

using sim::number_of;
using sim::runtime::call;

struct CUgraphExec_st {
  sim::Graph graph;
};

// Its destructor runs once the program and every graph have let go of it.
struct CUuserObject_st {
  std::shared_ptr<void> object;
  unsigned references;
};

namespace {

// A graph's handle is its address, which is known during the capture. From the end of that, it owns itself.
sim::Graph& graph_of(cudaGraph_t handle) { return *reinterpret_cast<sim::Graph*>(handle); }
cudaGraph_t handle_of(const std::shared_ptr<sim::Graph>& graph) { return reinterpret_cast<cudaGraph_t>(graph.get()); }

}  // namespace

// The modes differ only in which unsafe calls they refuse, and none of those is refused here.
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  thread_local cudaStreamCaptureMode current = cudaStreamCaptureModeGlobal;
  std::swap(*mode, current);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  return call([&] { sim::begin_capture(number_of(stream)); });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* handle) {
  return call([&] {
    std::shared_ptr<sim::Graph> graph = sim::end_capture(number_of(stream));
    graph->self = graph;
    *handle = handle_of(graph);
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* handle, const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  return call([&] {
    std::shared_ptr<sim::Graph> graph = sim::capture_of(number_of(stream));
    *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    if (id) *id = graph ? graph->id : 0;
    if (handle) *handle = handle_of(graph);
    if (dependencies) *dependencies = 0;
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t handle, cudaGraphNode_t* nodes, size_t* count) {
  if (nodes) sim_unsupported("list of a graph's nodes");
  *count = graph_of(handle).nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* made, cudaGraph_t handle, unsigned long long) {
  *made = new CUgraphExec_st{graph_of(handle)};
  (*made)->graph.self = nullptr;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* made, cudaGraph_t handle, unsigned long long flags) {
  return cudaGraphInstantiate(made, handle, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t launched, cudaStream_t stream) {
  return call([&] {
    int number = number_of(stream);
    sim::trace("cuda_runtime", "cudaGraphLaunch", number);
    for (const auto& node : launched->graph.nodes) {
      node(number);
    }
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t handle) {
  std::shared_ptr<sim::Graph> last_owner = std::move(graph_of(handle).self);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t launched) {
  delete launched;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* made, void* object, cudaHostFn_t destroy, unsigned references,
                                 unsigned) {
  *made = new CUuserObject_st{std::shared_ptr<void>(object, destroy), references};
  return cudaSuccess;
}

cudaError_t cudaUserObjectRelease(cudaUserObject_t object, unsigned references) {
  object->references -= references;
  if (!object->references) delete object;
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t handle, cudaUserObject_t object, unsigned references,
                                      unsigned flags) {
  graph_of(handle).retained.push_back(object->object);
  return flags & cudaGraphUserObjectMove ? cudaUserObjectRelease(object, references) : cudaSuccess;
}
