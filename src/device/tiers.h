/* The tiers of one model, in order of preference. A tier that fails is skipped for some steps. */
#ifndef RC_TIERS_H
#define RC_TIERS_H

#include "base/error.h"
#include "store/tier.h"

typedef struct rc_tiers {
    recoup_tier *at[RECOUP_MAX_TIERS]; /* references, up to the first NULL */
    int resting_steps[RECOUP_MAX_TIERS];
    bool has_failed;
    char failure[RC_MESSAGE_BYTES]; /* the latest */
} rc_tiers;

void rc_tiers_init(rc_tiers *tiers, recoup_tier *const given[RECOUP_MAX_TIERS]);
void rc_tiers_clear(rc_tiers *tiers);

/* NULL if there is no tier at `index`, or that tier has failed lately. */
static inline recoup_tier *rc_tiers_usable(const rc_tiers *tiers, size_t index) {
    return tiers->resting_steps[index] ? NULL : tiers->at[index];
}

int64_t rc_tiers_free_bytes(const rc_tiers *tiers);

/* The time to offload a byte to the first usable tier and fetch it back; HUGE_VAL without a
 * tier. */
double rc_tiers_round_trip_seconds_per_byte(const rc_tiers *tiers);

/* Takes the failure's cause from recoup_last_error(). */
void rc_tiers_note_failure(rc_tiers *tiers, const recoup_tier *tier);
void rc_tiers_begin_step(rc_tiers *tiers);

#endif
