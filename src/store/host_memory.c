#include "store/host_memory.h"

#include "base/error.h"

#include <stdlib.h>

size_t rc_free_ram_bytes(void) {
    char stated[32];
    if (!rc_os_variable("RECOUP_FREE_RAM_BYTES", stated, sizeof stated))
        return rc_os_free_ram_bytes();
    char *end = NULL;
    size_t stated_bytes = strtoull(stated, &end, 10);
    return *end ? rc_os_free_ram_bytes() : stated_bytes;
}

double rc_spare_ram_bytes(double share, size_t held_bytes, int ranks) {
    double held = (double)held_bytes;
    return ((share * ((double)rc_free_ram_bytes() + held)) - held) / ranks;
}

/* On Windows it is not safe to keep pinning until the driver refuses. */
static bool is_within_budget(const rc_cuda *cuda, size_t bytes) {
    rc_video_memory memory;
    return !rc_cuda_read_video_memory(cuda, &memory) || !memory.in_ram.budget_bytes ||
           (double)(memory.in_ram.used_bytes + bytes) <=
               RC_PINNING_SHARE * (double)memory.in_ram.budget_bytes;
}

recoup_status rc_pin(const rc_cuda *cuda, rc_pinning kind, size_t bytes, char **data) {
    if (kind != RC_PIN_BUFFERS && !is_within_budget(cuda, bytes))
        return rc_fail(RECOUP_FULL, "cannot pin %zu bytes: Windows allows about half of the RAM",
                       bytes);
    void *pinned = *data;
    recoup_status status = kind == RC_PIN_IN_PLACE
                               ? RC_CUDA(cuda, cuMemHostRegister, pinned, bytes, 0)
                               : RC_CUDA(cuda, cuMemHostAlloc, &pinned, bytes, 0);
    if (status != RECOUP_OK)
        return rc_fail(RECOUP_FULL, "cannot pin %zu bytes: %s", bytes, recoup_last_error());
    if (kind != RC_PIN_IN_PLACE) *data = pinned;
    return RECOUP_OK;
}

void rc_unpin(const rc_cuda *cuda, rc_pinning kind, char *data) {
    if (data)
        (void)(kind == RC_PIN_IN_PLACE ? cuda->cuMemHostUnregister : cuda->cuMemFreeHost)(data);
}
