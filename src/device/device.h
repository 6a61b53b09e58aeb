/* One device: the host's callbacks for it, its clock, and what the work on it has cost. */
#ifndef RC_DEVICE_H
#define RC_DEVICE_H

#include "store/clock.h"

typedef struct rc_costs {
    double replay_seconds, replay_flops, stall_seconds;
} rc_costs;

typedef struct rc_device {
    recoup_host host;
    recoup_device traits;
    rc_clock *clock; /* NULL on an untimed device */
    rc_costs costs;  /* since the step began */
    /* The user has interrupted the step, so no new offload starts that would delay the clean-up. */
    bool is_interrupted;
    /* Transfers that failed, or found no room where a plan had counted on it. */
    uint64_t failed_transfers;
} rc_device;

recoup_status rc_device_init(rc_device *device, const recoup_host *host,
                             const recoup_device *traits);
void rc_device_clear(rc_device *device);

/* The CUDA stream that compute is using, or NULL. */
static inline void *rc_device_stream(const rc_device *device) {
    return device->host.stream ? device->host.stream(device->host.context) : NULL;
}

#endif
