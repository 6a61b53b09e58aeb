// The driver's calls, most of which go through the runtime's.
#include "calls.h"

#include <dlfcn.h>

namespace {

// A context is the address of its device's entry.
char contexts[MOST_DEVICES];
thread_local std::vector<std::pair<int, bool>> pushed;

// The driver's errors are not the runtime's last error.
template <class Call> CUresult in_context(Call call) {
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    cudaError_t before = last_error;
    auto result = CUresult(call());
    last_error = before;
    return result;
}

} // namespace

#define AS_RUNTIME(call) in_context([&] { return call; })

extern "C" {

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return CUresult(cudaDriverGetVersion(version)); }
CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "refused by the stand-in";
    return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int *count) { return CUresult(cudaGetDeviceCount(count)); }
CUresult cuDeviceGet(CUdevice *device, int i) {
    *device = i;
    return i < machine().device_count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute a, CUdevice d) {
    return CUresult(cudaDeviceGetAttribute(value, cudaDeviceAttr(a), d));
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice d) {
    *context = CUcontext(contexts + d);
    is_active[d] = true;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRelease(CUdevice) { return CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxGetState(CUdevice d, unsigned *flags, int *active) {
    *flags = 0;
    *active = is_active[d];
    return CUDA_SUCCESS;
}
CUresult cuCtxGetCurrent(CUcontext *context) {
    *context = has_context ? CUcontext(contexts + current_device) : nullptr;
    return CUDA_SUCCESS;
}
CUresult cuCtxGetDevice(CUdevice *device) {
    if (!has_context) return CUDA_ERROR_INVALID_CONTEXT;
    *device = current_device;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    has_context = context;
    if (context) current_device = int((char *)context - contexts);
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    pushed.push_back({current_device, has_context});
    return cuCtxSetCurrent(context);
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    if (pushed.empty()) return CUDA_ERROR_INVALID_CONTEXT;
    if (context) cuCtxGetCurrent(context);
    std::tie(current_device, has_context) = pushed.back();
    pushed.pop_back();
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    return CUresult(cudaThreadExchangeStreamCaptureMode((cudaStreamCaptureMode *)mode));
}
CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
    return AS_RUNTIME(cudaStreamCreateWithFlags(stream, flags));
}
CUresult cuStreamDestroy(CUstream) { return CUDA_SUCCESS; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
    return machine().ignores_waits ? CUDA_SUCCESS
                                   : AS_RUNTIME(cudaStreamWaitEvent(stream, event, 0));
}
CUresult cuStreamSynchronize(CUstream stream) { return AS_RUNTIME(cudaStreamSynchronize(stream)); }
CUresult cuLaunchHostFunc(CUstream stream, CUhostFn f, void *argument) {
    return AS_RUNTIME(cudaLaunchHostFunc(stream, f, argument));
}
CUresult cuEventCreate(CUevent *event, unsigned flags) {
    return AS_RUNTIME(cudaEventCreateWithFlags(event, flags));
}
CUresult cuEventDestroy(CUevent event) { return CUresult(cudaEventDestroy(event)); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
    return AS_RUNTIME(cudaEventRecord(event, stream));
}
CUresult cuEventQuery(CUevent event) { return AS_RUNTIME(cudaEventQuery(event)); }
CUresult cuEventSynchronize(CUevent event) {
    has_modelled_clock = !is_program_thread && standin::value_limit() != SIZE_MAX;
    return AS_RUNTIME(cudaEventSynchronize(event));
}
CUresult cuEventElapsedTime(float *ms, CUevent start, CUevent end) {
    return AS_RUNTIME(cudaEventElapsedTime(ms, start, end));
}
CUresult cuMemHostAlloc(void **host, size_t bytes, unsigned) {
    return AS_RUNTIME(cudaHostAlloc(host, bytes, 0));
}
CUresult cuMemFreeHost(void *host) { return AS_RUNTIME(unpin(host, true)); }
CUresult cuMemHostRegister(void *host, size_t bytes, unsigned) {
    return AS_RUNTIME(pin(host, bytes));
}
CUresult cuMemHostUnregister(void *host) { return AS_RUNTIME(unpin(host, false)); }
CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t n, CUstream s) {
    return AS_RUNTIME(machine().is_device((void *)from) ? copy(to, (void *)from, n, s)
                                                        : cudaErrorInvalidValue);
}
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t n, CUstream s) {
    return AS_RUNTIME(machine().is_device((void *)to) ? copy((void *)to, from, n, s)
                                                      : cudaErrorInvalidValue);
}

// Kernels that are compiled at run time, by PyTorch's jiterator or by Triton.
CUresult cuGetExportTable(const void **table, const CUuuid *) {
    *table = nullptr;
    return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuModuleLoadData(CUmodule *module, const void *) {
    *module = CUmodule(contexts);
    return CUDA_SUCCESS;
}
CUresult cuModuleLoad(CUmodule *module, const char *) { return cuModuleLoadData(module, nullptr); }
CUresult cuModuleUnload(CUmodule) { return CUDA_SUCCESS; }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule, const char *) {
    *function = CUfunction(contexts);
    return CUDA_SUCCESS;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute a, CUfunction) {
    *value = a == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : a == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                          : 0;
    return CUDA_SUCCESS;
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }
CUresult cuCtxGetLimit(size_t *value, CUlimit) {
    *value = 1024;
    return CUDA_SUCCESS;
}
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction f, void **, void **) {
    return CUresult(launch(f, c->hStream));
}

CUresult cuLaunchKernel(CUfunction f, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, CUstream s, void **, void **) {
    return CUresult(launch(f, s));
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute, CUdeviceptr address) {
    *(CUdeviceptr *)value = address;
    return machine().is_device((void *)address) || standin::is_pinned((void *)address)
               ? CUDA_SUCCESS
               : CUDA_ERROR_INVALID_VALUE;
}

// Expandable segments.
CUresult cuMemGetAllocationGranularity(size_t *bytes, const CUmemAllocationProp *,
                                       CUmemAllocationGranularity_flags) {
    *bytes = GRANULE;
    return CUDA_SUCCESS;
}
CUresult cuMemSetAccess(CUdeviceptr, size_t, const CUmemAccessDesc *, size_t) {
    return CUDA_SUCCESS;
}
CUresult cuMemAddressFree(CUdeviceptr address, size_t) {
    LOCKED;
    m.reserved.erase(address);
    return CUDA_SUCCESS;
}
CUresult cuMemUnmap(CUdeviceptr address, size_t bytes) {
    LOCKED;
    m.forget((void *)address, bytes);
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *address, size_t bytes, size_t, CUdeviceptr,
                             unsigned long long) {
    LOCKED;
    *address = CUdeviceptr(m.reserve(whole(bytes), current_device));
    return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *where, unsigned long long) {
    LOCKED;
    if (!m.take(where->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    m.counters["mappings"]++;
    *handle = uintptr_t(new Range{bytes, where->location.id});
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    LOCKED;
    auto *range = (Range *)handle;
    m.used_bytes[range->device] -= range->bytes;
    delete range;
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, size_t bytes, size_t, CUmemGenericAllocationHandle,
                  unsigned long long) {
    machine().spoil((void *)address, bytes);
    return CUDA_SUCCESS;
}

static int unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
    void *self = dlopen("libcuda.so.1", RTLD_NOW);
    *function = dlsym(self, (std::string(name) + "_v2").c_str());
    if (!*function) *function = dlsym(self, name);
    if (!*function) *function = (void *)unsupported;
    if (status) *status = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

} // extern "C"
