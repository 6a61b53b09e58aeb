/* Reads a device's memory during one step. All bytes count from the step's start.
 *
 * The *level* is the memory in use without what only recoup holds, so no plan can change it.
 *
 * A GPU's allocator gives only bounds on the peak between two readings, and the upper bound can be
 * far too high. The meter caps it at `plausible_bytes` above the lower bound. Only the lower bound
 * is ever compared with a budget. */
#ifndef RC_METER_H
#define RC_METER_H

#include "recoup.h"

typedef struct rc_meter {
    const recoup_host *host;
    int64_t start_bytes;
    int64_t record_bytes; /* the host's own records, which its readings leave out */
    int64_t held_bytes;   /* that only recoup keeps alive; tapes keep this up to date */
    int64_t moving_bytes; /* on their way to or from a tier; tapes update this too */
    int64_t plausible_bytes;
    int64_t level_bytes;               /* at the latest reading */
    int64_t likely_bytes, least_bytes; /* the step's peak: an estimate, and a lower bound */
    int64_t peak_level_bytes;          /* since the meter was resumed */
    int64_t gap_peak_bytes;            /* the highest level since the owner last set this */
    bool has_failed;                   /* a reading failed, so the other fields are unreliable */
} rc_meter;

void rc_meter_start(rc_meter *meter, const recoup_host *host);

/* Returns by how much the peak since the previous reading lay above what is in use now. */
int64_t rc_meter_read(rc_meter *meter);

/* Both read the meter. Pausing returns the highest level since it was started or resumed. */
void rc_meter_resume(rc_meter *meter);
int64_t rc_meter_pause(rc_meter *meter);

#endif
