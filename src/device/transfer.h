/* Moves bytes between a device and its tiers. A transfer is started, and later *settled*: waited
 * for and ended. A *parcel* is the copy that a tier holds. */
#ifndef RC_TRANSFER_H
#define RC_TRANSFER_H

#include "device/device.h"
#include "device/tiers.h"

typedef enum rc_motion { RC_STILL, RC_GOING_OUT, RC_COMING_IN } rc_motion;

/* Where some bytes are: on the device, in a tier, in both, or nowhere. */
typedef struct rc_place {
    void *buffer; /* the host's reference to device memory */
    void *stream; /* the stream that the buffer was allocated on, and is freed to */
    rc_parcel *parcel;
    recoup_tier *tier; /* the parcel's */
    rc_motion motion;
    uint16_t page_offset;
} rc_place;

/* Starts copying the buffer to the first tier that takes it, trying `planned` first unless that is
 * NULL. Returns whether one did. */
bool rc_place_put(rc_place *place, rc_device *device, rc_tiers *tiers, size_t bytes,
                  const recoup_tier *planned);

/* Starts copying the parcel into a new buffer. `host_call` is for the host's `allocate`. */
recoup_status rc_place_fetch(rc_place *place, rc_device *device, void *host_call, size_t bytes);

/* Waits for the transfer under way. If a copy to a tier has failed, frees the parcel. */
recoup_status rc_place_settle(rc_place *place, rc_device *device, rc_tiers *tiers);

void rc_place_note_failure(const rc_place *place, rc_device *device, rc_tiers *tiers);

/* No transfer may be under way when either of these is called. */
void rc_place_drop_buffer(rc_place *place, const rc_device *device);
void rc_place_drop_parcel(rc_place *place);

#endif
