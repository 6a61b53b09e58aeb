// NVML, which the allocator asks when memory runs out.
#include "calls.h"

constexpr int NOT_SUPPORTED = 3;

extern "C" {

int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlDeviceGetCount_v2(int *count) {
    *count = machine().device_count;
    return 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char *, void **device) {
    *device = &machine();
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void *, unsigned *count, void *) {
    *count = 0;
    return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType() { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2() { return NOT_SUPPORTED; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return cudaDriverGetVersion(version); }
int nvmlDeviceGetGpuFabricInfoV() { return 0; }

} // extern "C"
