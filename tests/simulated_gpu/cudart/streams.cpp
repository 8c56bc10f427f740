// The functions of libcudart for streams and events.

#include "cudart/calls.h"

using sim::number_of;
using sim::runtime::call;

struct CUstream_st {
  int priority;
};

struct CUevent_st {
  unsigned flags;
  std::shared_ptr<sim::Event> event = std::make_shared<sim::Event>();  // A graph may outlive the handle.
};

namespace {

constexpr int kHighestPriority = -5;

void require_ready(bool is_ready) {
  if (!is_ready) throw sim::Error(cudaErrorNotReady);
}

}  // namespace

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return call([&] {
    *least = 0;
    *greatest = kHighestPriority;
  });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  return call([&] {
    sim::use_device(sim::current_device());
    *stream = new CUstream_st{priority};
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

// The handle is kept, so that no later stream gets its address and with that its queue.
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return call([&] { *priority = number_of(stream) ? stream->priority : 0; });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return call([&] { require_ready(sim::query_stream(number_of(stream))); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return call([&] { sim::synchronize_stream(number_of(stream)); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned flags) {
  return call([&] {
    auto wait = [event = handle->event](int waiting) { sim::wait(waiting, *event); };
    auto graph = flags == cudaEventWaitExternal ? sim::capture_of(number_of(stream)) : nullptr;
    graph ? graph->nodes.push_back(wait) : wait(number_of(stream));
  });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned flags) {
  return call([&] {
    sim::use_device(sim::current_device());
    *handle = new CUevent_st{flags};
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) { return cudaEventCreateWithFlags(handle, cudaEventDefault); }

cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  delete handle;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned flags) {
  return call([&] {
    auto record = [event = handle->event](int recording) { sim::record(*event, recording); };
    auto graph = flags == cudaEventRecordExternal ? sim::capture_of(number_of(stream)) : nullptr;
    graph ? graph->nodes.push_back(record) : record(number_of(stream));
  });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream) {
  return cudaEventRecordWithFlags(handle, stream, cudaEventRecordDefault);
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  return call([&] { require_ready(sim::query(*handle->event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return call([&] { sim::synchronize(*handle->event, !(handle->flags & cudaEventBlockingSync)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return call([&] {
    if ((start->flags | end->flags) & cudaEventDisableTiming) throw sim::Error(cudaErrorInvalidResourceHandle);
    double start_s = sim::time_of(*start->event);
    double end_s = sim::time_of(*end->event);
    require_ready(start_s && end_s);
    *milliseconds = 1000 * (end_s - start_s);
  });
}
