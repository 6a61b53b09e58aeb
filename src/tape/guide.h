/* What a tape is told to do. It is only advice: whatever it says, no saved value is lost. */
#ifndef RC_GUIDE_H
#define RC_GUIDE_H

#include "plan/plan.h"

/* Where a plan sends an offloaded value, and when the device's copy is freed. */
typedef struct rc_route {
    const recoup_tier *tier; /* NULL: any tier, and the device's copy is freed at once */
    rc_moment settle_at;
} rc_route;

/* A call follows these fates for as long as it does what `program` does. */
typedef struct rc_guide {
    rc_program *program; /* a reference, or NULL */
    uint8_t *fates;
    rc_route *routes; /* for each value; NULL if no transfer is planned */
    bool rerun;
} rc_guide;

/* Copies `fates`, and leaves no routes. */
recoup_status rc_guide_set(rc_guide *guide, rc_program *program, const uint8_t *fates, bool rerun);
void rc_guide_drop_routes(rc_guide *guide);
void rc_guide_clear(rc_guide *guide);

#endif
