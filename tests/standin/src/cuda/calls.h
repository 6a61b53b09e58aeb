// What the calls of CUDA's runtime and driver share. Most of that state is a thread's own.
#pragma once
#include "machine.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <utility>

inline thread_local int current_device;
// How many operators the thread is inside.
inline thread_local int depth;
// What the copies across the link have taken inside the outermost of those operators.
inline thread_local double copied_seconds;
inline thread_local cudaError_t last_error;
inline thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
// The driver's calls need a context. The runtime's make one current by themselves.
inline thread_local bool has_context;
// `memcpy` reads it, so the first access must not allocate.
[[gnu::tls_model("initial-exec")]] inline thread_local bool is_in_host_function;
inline bool is_active[MOST_DEVICES];
// How many CUDA graphs are being captured.
inline int captures;

inline cudaError_t fail(cudaError_t error) { return last_error = error; }
inline cudaError_t ok() {
    has_context = is_active[current_device] = true;
    return cudaSuccess;
}
inline size_t whole(size_t bytes) { return (bytes + GRANULE - 1) / GRANULE * GRANULE; }

inline CUstream_st &resolve(cudaStream_t stream) {
    return uintptr_t(stream) <= 2 ? machine().defaults[current_device] : *stream;
}

inline void settle(cudaStream_t stream) {
    LOCKED;
    m.catch_up(resolve(stream).seen);
}

inline bool breaks_capture(const char *who) {
    if (!captures || capture_mode == cudaStreamCaptureModeRelaxed) return false;
    machine().complain(std::string(who) + " while a CUDA graph is being captured");
    return true;
}

cudaError_t launch(const void *function, cudaStream_t handle);
cudaError_t copy(void *to, const void *from, size_t bytes, cudaStream_t handle);
cudaError_t pin(void *host, size_t bytes);
cudaError_t unpin(void *host, bool unmaps);
