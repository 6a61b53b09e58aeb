// The runtime's streams, events and graphs.
#include "calls.h"

static bool has_come(const Clock &seen, double done) {
    LOCKED;
    if (done > m.now() && is_program_thread) {
        m.pay(CALL_SECONDS);
        return false;
    }
    m.host_seen.merge(seen);
    m.catch_up(seen);
    return true;
}

extern "C" {

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    *stream = new CUstream_st{current_device};
    return ok();
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    return cudaStreamCreateWithPriority(stream, 0, 0);
}
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return has_come(resolve(stream).seen, resolve(stream).done) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
    LOCKED;
    CUstream_st &stream = resolve(handle);
    if (stream.capture || breaks_capture("a wait for a stream"))
        return fail(cudaErrorStreamCaptureUnsupported);
    m.wait_for(stream.seen, stream.done, "syncs_stream");
    return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = new CUevent_st{current_device, !(flags & cudaEventDisableTiming)};
    return ok();
}

cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t s, unsigned) {
    return cudaEventRecord(event, s);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
    LOCKED;
    CUstream_st &stream = resolve(handle);
    if (event->device != stream.device) return fail(cudaErrorInvalidResourceHandle);
    m.counters["event_records"]++;
    m.pay(CALL_SECONDS);
    m.enqueue(stream, 0);
    event->is_recorded = true;
    event->seen = stream.seen;
    event->done = stream.done;
    event->recorded_at = m.own_now();
    event->capture = stream.capture;
    return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned) {
    LOCKED;
    CUstream_st &stream = resolve(handle);
    m.counters["stream_waits"]++;
    worker_seconds = std::max(worker_seconds, event->recorded_at);
    m.pay(CALL_SECONDS);
    m.enqueue(stream, 0);
    if (event->capture && captures) stream.capture = event->capture;
    stream.seen.merge(event->seen);
    stream.done = std::max(stream.done, event->done);
    return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (breaks_capture("a query of an event")) return fail(cudaErrorStreamCaptureUnsupported);
    return has_come(event->seen, event->done) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    LOCKED;
    if (breaks_capture("a wait for an event")) return fail(cudaErrorStreamCaptureUnsupported);
    m.wait_for(event->seen, event->done, "syncs_event");
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    LOCKED;
    for (cudaEvent_t event : {start, end}) {
        if (!event->has_timing || !event->is_recorded) return fail(cudaErrorInvalidResourceHandle);
        if (event->done > m.now()) return cudaErrorNotReady;
    }
    *milliseconds = float(1000 * (end->done - start->done));
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, capture_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus *status) {
    *status = resolve(stream).capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return ok();
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **,
                                     size_t *count) {
    if (id) *id = uintptr_t(resolve(stream).capture);
    if (graph) *graph = resolve(stream).capture;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    LOCKED;
    m.enqueue(resolve(stream), 0);
    resolve(stream).capture = new CUgraph_st;
    captures++;
    return ok();
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    LOCKED;
    *graph = resolve(stream).capture;
    captures--;
    for (CUstream_st *joined : m.streams)
        if (joined->capture == *graph) joined->capture = nullptr;
    return ok();
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *, size_t *count) {
    *count = graph->size();
    return ok();
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph,
                                          unsigned long long) {
    *made = cudaGraphExec_t(graph);
    return ok();
}
cudaError_t cudaGraphDestroy(cudaGraph_t) { return ok(); }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t) { return ok(); }

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t) {
    for (auto &work : *cudaGraph_t(graph)) work();
    return ok();
}

} // extern "C"
