// The runtime's launches. Kernels do nothing here: the follower gives them values.
#include "calls.h"

namespace {

struct Launch {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

thread_local std::vector<Launch> configurations;

// Libraries register their kernels before this one's constructors run.
std::map<const void *, const char *> &kernel_names() {
    static auto *names = new std::map<const void *, const char *>;
    return *names;
}

} // namespace

cudaError_t launch(const void *function, cudaStream_t handle) {
    LOCKED;
    CUstream_st &stream = resolve(handle);
    if (stream.device != current_device) return fail(cudaErrorInvalidResourceHandle);
    m.counters["launches"]++;
    m.launch(stream);
    if (!depth) {
        m.enqueue(stream, LEAST_KERNEL_SECONDS);
        auto name = kernel_names().find(function);
        if (standin::value_limit() == SIZE_MAX)
            m.complain(
                "no values for the kernel " +
                std::string(name == kernel_names().end() ? "?" : name->second).substr(0, 160));
    }
    return ok();
}

extern "C" {

// For cuBLAS and cuDNN, whose calls each count as one launch.
int standin_library_launch() {
    LOCKED;
    m.counters["launches"]++;
    m.launch(resolve(nullptr));
    return 0;
}

// So that staging a storage without contents takes no RAM.
void *memcpy(void *to, const void *from, size_t bytes) noexcept {
    return is_in_host_function && bytes > standin::value_limit() ? to : memmove(to, from, bytes);
}

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}
void __cudaRegisterFatBinaryEnd(void **) {}
void __cudaUnregisterFatBinary(void **) {}
void __cudaRegisterVar() {}
char __cudaInitModule(void **) { return 1; }
void __cudaRegisterFunction(void **, const char *function, char *, const char *name) {
    kernel_names()[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    configurations.push_back({grid, block, shared, stream});
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared,
                                       cudaStream_t *stream) {
    Launch &last = configurations.back();
    *grid = last.grid;
    *block = last.block;
    *shared = last.shared;
    *stream = last.stream;
    configurations.pop_back();
    return cudaSuccess;
}

cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void *f, dim3, dim3, void **, size_t, cudaStream_t s) {
    return launch(f, s);
}
cudaError_t cudaLaunchKernel(const void *f, dim3, dim3, void **, size_t, cudaStream_t s) {
    return launch(f, s);
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *c, const void *f, void **) {
    return launch(f, c->stream);
}
cudaError_t cudaFuncSetAttribute(const void *, cudaFuncAttribute, int) { return ok(); }

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *found, const void *) {
    *found = {};
    found->maxThreadsPerBlock = 1024;
    found->numRegs = 32;
    // CUB insists on a version that PyTorch was built for, and sm_89 runs the code of sm_86.
    found->binaryVersion = found->ptxVersion =
        10 * machine().card.major + std::min(machine().card.minor, 6);
    return ok();
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *, int,
                                                                   size_t, unsigned) {
    *blocks = 2;
    return ok();
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *argument) {
    LOCKED;
    m.counters["host_functions"]++;
    m.enqueue(resolve(stream), LINK_LATENCY_SECONDS);
    m.put_off(resolve(stream), [=] {
        is_in_host_function = true;
        function(argument);
        is_in_host_function = false;
    });
    return cudaSuccess;
}

} // extern "C"
