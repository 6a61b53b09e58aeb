/* The part of the CUDA driver API that recoup uses, declared here so that it builds without CUDA
 * and loaded when first needed. A test checks every declaration against cuda.h. */
#ifndef RC_DRIVER_H
#define RC_DRIVER_H

#include "store/backend.h"

typedef unsigned int rc_result;
typedef unsigned long long rc_device_address;
typedef struct CUctx_st *rc_context;
typedef struct CUstream_st *rc_stream;
typedef struct CUevent_st *rc_event;

enum {
    RC_CUDA_SUCCESS = 0,
    RC_CUDA_ERROR_NOT_READY = 600,
    RC_CU_STREAM_NON_BLOCKING = 1,
    RC_CU_EVENT_DEFAULT = 0,
    RC_CU_EVENT_BLOCKING_SYNC = 1,
    RC_CU_EVENT_DISABLE_TIMING = 2,
    RC_CU_STREAM_CAPTURE_MODE_RELAXED = 2,
};

/* X(name, the symbol that cuda.h means by it, parameters). Where the two differ, the driver also
 * exports the bare name, with an older meaning such as 32-bit sizes. */
#define RC_DRIVER_CALLS(X)                                                                         \
    X(cuGetErrorString, cuGetErrorString, (rc_result error, const char **text))                    \
    X(cuInit, cuInit, (unsigned flags))                                                            \
    X(cuDeviceGet, cuDeviceGet, (int *device, int ordinal))                                        \
    X(cuDevicePrimaryCtxRetain, cuDevicePrimaryCtxRetain, (rc_context * context, int device))      \
    X(cuDevicePrimaryCtxRelease, cuDevicePrimaryCtxRelease_v2, (int device))                       \
    X(cuCtxPushCurrent, cuCtxPushCurrent_v2, (rc_context context))                                 \
    X(cuCtxPopCurrent, cuCtxPopCurrent_v2, (rc_context * context))                                 \
    X(cuThreadExchangeStreamCaptureMode, cuThreadExchangeStreamCaptureMode, (unsigned *mode))      \
    X(cuStreamCreate, cuStreamCreate, (rc_stream * stream, unsigned flags))                        \
    X(cuStreamDestroy, cuStreamDestroy_v2, (rc_stream stream))                                     \
    X(cuStreamWaitEvent, cuStreamWaitEvent, (rc_stream stream, rc_event event, unsigned flags))    \
    X(cuStreamSynchronize, cuStreamSynchronize, (rc_stream stream))                                \
    X(cuLaunchHostFunc, cuLaunchHostFunc, (rc_stream stream, void (*run)(void *), void *argument)) \
    X(cuEventCreate, cuEventCreate, (rc_event * event, unsigned flags))                            \
    X(cuEventDestroy, cuEventDestroy_v2, (rc_event event))                                         \
    X(cuEventRecord, cuEventRecord, (rc_event event, rc_stream stream))                            \
    X(cuEventSynchronize, cuEventSynchronize, (rc_event event))                                    \
    X(cuEventElapsedTime, cuEventElapsedTime_v2,                                                   \
      (float *milliseconds, rc_event start, rc_event end))                                         \
    X(cuMemHostAlloc, cuMemHostAlloc, (void **host, size_t bytes, unsigned flags))                 \
    X(cuMemFreeHost, cuMemFreeHost, (void *host))                                                  \
    X(cuMemHostRegister, cuMemHostRegister_v2, (void *host, size_t bytes, unsigned flags))         \
    X(cuMemHostUnregister, cuMemHostUnregister, (void *host))                                      \
    X(cuMemcpyDtoHAsync, cuMemcpyDtoHAsync_v2,                                                     \
      (void *host, rc_device_address device, size_t bytes, rc_stream stream))                      \
    X(cuMemcpyHtoDAsync, cuMemcpyHtoDAsync_v2,                                                     \
      (rc_device_address device, const void *host, size_t bytes, rc_stream stream))

/* One device, with a reference to its primary context: the one that PyTorch uses. */
typedef struct rc_cuda {
/* NOLINTNEXTLINE(bugprone-macro-parentheses): a declarator */
#define RC_DRIVER_FIELD(name, symbol, parameters) rc_result(*name) parameters;
    RC_DRIVER_CALLS(RC_DRIVER_FIELD)
#undef RC_DRIVER_FIELD
    void *library;
    int ordinal, device;
    rc_context context;
    int process;
} rc_cuda;

recoup_status rc_cuda_open(rc_cuda *cuda, int ordinal);

/* Accepts an rc_cuda that is all zero or failed to open. */
void rc_cuda_close(rc_cuda *cuda);

/* Both return false where the operating system gives the device no memory budget.
 * rc_cuda_video_memory creates no CUDA context. */
bool rc_cuda_video_memory(int ordinal, rc_video_memory *memory);
bool rc_cuda_read_video_memory(const rc_cuda *cuda, rc_video_memory *memory);

/* Makes the context current on this thread; leaving restores what was current before. */
recoup_status rc_cuda_enter(const rc_cuda *cuda);
void rc_cuda_leave(const rc_cuda *cuda);

/* Evaluates `call` between entering and leaving, and yields its status. */
#define RC_IN_CONTEXT(cuda, call)                                                                  \
    (rc_cuda_enter(cuda) == RECOUP_OK ? rc_cuda_leave_with((cuda), (call)) : RECOUP_DEVICE)
static inline recoup_status rc_cuda_leave_with(const rc_cuda *cuda, recoup_status status) {
    rc_cuda_leave(cuda);
    return status;
}

/* Like rc_cuda_enter, for recoup's own threads. Relaxes the stream capture mode, or their waiting
 * and pinning would break a CUDA graph that the user's code is capturing. */
recoup_status rc_cuda_enter_aside(const rc_cuda *cuda);

/* Like rc_cuda_enter, for clean-up. Returns false, without noting an error, if it cannot. */
bool rc_cuda_try_enter(const rc_cuda *cuda);

/* Makes a call, and turns its failure into RECOUP_DEVICE. */
#define RC_CUDA(cuda, name, ...) rc_cuda_check((cuda), #name, (cuda)->name(__VA_ARGS__))
recoup_status rc_cuda_check(const rc_cuda *cuda, const char *name, rc_result result);

/* Blocks until the work queued on `stream` so far has run. If that fails twice, the context is dead
 * and runs nothing at all. Needs no current context, and leaves recoup_last_error() unchanged. */
void rc_cuda_drain(const rc_cuda *cuda, rc_stream stream);

/* Accepts NULL, and makes the context current by itself. */
void rc_cuda_free_event_outside(const rc_cuda *cuda, rc_event event);

/* The rest need the context to be current. */

/* What an event is for, as the driver's flags. */
typedef enum rc_event_use {
    RC_TO_TIME = RC_CU_EVENT_DEFAULT,
    RC_TO_ORDER = RC_CU_EVENT_DISABLE_TIMING,
    RC_TO_SLEEP_ON = RC_CU_EVENT_DISABLE_TIMING | RC_CU_EVENT_BLOCKING_SYNC,
} rc_event_use;

/* Records `*event`, creating it if it is NULL. So an event that exists has been recorded, and can
 * be waited for. */
recoup_status rc_cuda_record(const rc_cuda *cuda, rc_event *event, rc_event_use use,
                             rc_stream stream);

/* Accepts NULL. */
void rc_cuda_free_event(const rc_cuda *cuda, rc_event event);

/* Makes `stream` wait for the work queued on `other` so far. `*event` can be reused at once. */
recoup_status rc_cuda_follow(const rc_cuda *cuda, rc_stream stream, rc_stream other,
                             rc_event *event);

/* Queues a copy between pinned memory and the device. */
recoup_status rc_cuda_copy(const rc_cuda *cuda, rc_direction direction, void *host, void *device,
                           size_t bytes, rc_stream stream);

/* Never waits: returns RC_CUDA_ERROR_NOT_READY until both events have been reached. */
rc_result rc_cuda_between(const rc_cuda *cuda, rc_event start, rc_event end, double *seconds);

#endif
