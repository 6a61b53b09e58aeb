#include "store/driver.h"

#include "base/error.h"

#include <string.h>

static const struct {
    const char *symbol;
    size_t field_offset;
} calls[] = {
#define DESCRIBE_CALL(name, symbol, parameters) {#symbol, offsetof(rc_cuda, name)},
    RC_DRIVER_CALLS(DESCRIBE_CALL)
#undef DESCRIBE_CALL
};

static void *find_call(void *library, const char *symbol) {
    void *function = rc_os_find_symbol(library, symbol);
    /* Drivers before CUDA 12.8 have only the first version, whose parameters are the same. */
    if (!function && strcmp(symbol, "cuEventElapsedTime_v2") == 0)
        return rc_os_find_symbol(library, "cuEventElapsedTime");
    return function;
}

/* The library is never unloaded, since its own threads outlive any use of it. */
static recoup_status load(rc_cuda *cuda) {
    char path[RC_PATH_BYTES];
    bool is_named = rc_os_variable("RECOUP_CUDA_DRIVER", path, sizeof path);
    const char *cause = NULL;
    cuda->library = rc_os_load_library(is_named ? path : rc_os_cuda_driver, &cause);
    if (!cuda->library) return rc_fail(RECOUP_DEVICE, "cannot load the CUDA driver: %s", cause);
    for (size_t i = 0; i < sizeof calls / sizeof *calls; i++) {
        void *function = find_call(cuda->library, calls[i].symbol);
        if (!function)
            return rc_fail(RECOUP_DEVICE,
                           "the CUDA driver lacks %s; it must be for CUDA 11 or later",
                           calls[i].symbol);
        memcpy((char *)cuda + calls[i].field_offset, (const void *)&function, sizeof function);
    }
    return RECOUP_OK;
}

static recoup_status find_device(rc_cuda *cuda, int ordinal) {
    *cuda = (rc_cuda){.ordinal = ordinal, .process = rc_os_process()};
    if (ordinal < 0) return rc_fail(RECOUP_INVALID, "%d is not a CUDA device", ordinal);
    RC_TRY(load(cuda));
    RC_TRY(RC_CUDA(cuda, cuInit, 0));
    return RC_CUDA(cuda, cuDeviceGet, &cuda->device, ordinal);
}

bool rc_cuda_read_video_memory(const rc_cuda *cuda, rc_video_memory *memory) {
    if (!rc_os_has_video_budgets) return false;
    rc_result (*get_luid)(char *luid, unsigned *node_mask, int device) =
        rc_os_find_symbol(cuda->library, "cuDeviceGetLuid");
    char luid[8] = {0};
    unsigned node_mask = 0;
    return get_luid && get_luid(luid, &node_mask, cuda->device) == RC_CUDA_SUCCESS &&
           rc_os_video_memory(luid, memory);
}

bool rc_cuda_video_memory(int ordinal, rc_video_memory *memory) {
    rc_cuda cuda;
    return rc_os_has_video_budgets && find_device(&cuda, ordinal) == RECOUP_OK &&
           rc_cuda_read_video_memory(&cuda, memory);
}

recoup_status rc_cuda_open(rc_cuda *cuda, int ordinal) {
    RC_TRY(find_device(cuda, ordinal));
    rc_context context = NULL;
    RC_TRY(RC_CUDA(cuda, cuDevicePrimaryCtxRetain, &context, cuda->device));
    cuda->context = context;
    return RECOUP_OK;
}

/* The driver must not be called in a forked child. */
static bool is_usable(const rc_cuda *cuda) {
    return cuda->context && cuda->process == rc_os_process();
}

void rc_cuda_close(rc_cuda *cuda) {
    if (is_usable(cuda)) (void)cuda->cuDevicePrimaryCtxRelease(cuda->device);
    cuda->context = NULL;
}

recoup_status rc_cuda_enter(const rc_cuda *cuda) {
    if (!is_usable(cuda)) return rc_fail(RECOUP_DEVICE, "CUDA cannot be used in a forked process");
    return RC_CUDA(cuda, cuCtxPushCurrent, cuda->context);
}

recoup_status rc_cuda_enter_aside(const rc_cuda *cuda) {
    RC_TRY(rc_cuda_enter(cuda));
    unsigned mode = RC_CU_STREAM_CAPTURE_MODE_RELAXED;
    (void)cuda->cuThreadExchangeStreamCaptureMode(&mode);
    return RECOUP_OK;
}

bool rc_cuda_try_enter(const rc_cuda *cuda) {
    return is_usable(cuda) && cuda->cuCtxPushCurrent(cuda->context) == RC_CUDA_SUCCESS;
}

void rc_cuda_leave(const rc_cuda *cuda) {
    rc_context left = NULL;
    (void)cuda->cuCtxPopCurrent(&left);
}

recoup_status rc_cuda_check(const rc_cuda *cuda, const char *name, rc_result result) {
    if (result == RC_CUDA_SUCCESS) return RECOUP_OK;
    const char *text = NULL;
    (void)cuda->cuGetErrorString(result, &text);
    return rc_fail(RECOUP_DEVICE, "%s failed on CUDA device %d: %s (error %u)", name, cuda->ordinal,
                   text ? text : "unknown error", result);
}

void rc_cuda_drain(const rc_cuda *cuda, rc_stream stream) {
    bool is_drained = false;
    for (int attempt = 0; attempt < 2 && !is_drained; attempt++) {
        if (!rc_cuda_try_enter(cuda)) continue;
        is_drained = cuda->cuStreamSynchronize(stream) == RC_CUDA_SUCCESS;
        rc_cuda_leave(cuda);
    }
}

recoup_status rc_cuda_record(const rc_cuda *cuda, rc_event *event, rc_event_use use,
                             rc_stream stream) {
    if (*event) return RC_CUDA(cuda, cuEventRecord, *event, stream);
    rc_event made = NULL;
    RC_TRY(RC_CUDA(cuda, cuEventCreate, &made, use));
    recoup_status status = RC_CUDA(cuda, cuEventRecord, made, stream);
    if (status == RECOUP_OK)
        *event = made;
    else
        rc_cuda_free_event(cuda, made);
    return status;
}

void rc_cuda_free_event(const rc_cuda *cuda, rc_event event) {
    if (event) (void)cuda->cuEventDestroy(event);
}

void rc_cuda_free_event_outside(const rc_cuda *cuda, rc_event event) {
    if (!event || !rc_cuda_try_enter(cuda)) return;
    rc_cuda_free_event(cuda, event);
    rc_cuda_leave(cuda);
}

recoup_status rc_cuda_follow(const rc_cuda *cuda, rc_stream stream, rc_stream other,
                             rc_event *event) {
    RC_TRY(rc_cuda_record(cuda, event, RC_TO_ORDER, other));
    return RC_CUDA(cuda, cuStreamWaitEvent, stream, *event, 0);
}

recoup_status rc_cuda_copy(const rc_cuda *cuda, rc_direction direction, void *host, void *device,
                           size_t bytes, rc_stream stream) {
    rc_device_address address = (uintptr_t)device;
    if (direction == RC_OUT) return RC_CUDA(cuda, cuMemcpyDtoHAsync, host, address, bytes, stream);
    return RC_CUDA(cuda, cuMemcpyHtoDAsync, address, host, bytes, stream);
}

rc_result rc_cuda_between(const rc_cuda *cuda, rc_event start, rc_event end, double *seconds) {
    float milliseconds = 0;
    rc_result result = cuda->cuEventElapsedTime(&milliseconds, start, end);
    if (result == RC_CUDA_SUCCESS) *seconds = (double)milliseconds / 1000;
    return result;
}
