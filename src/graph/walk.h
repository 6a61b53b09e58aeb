/* The walk through a block's backward: which operations restore a value, and when each value goes.
 *
 * The executor and the simulator both run this code, with different actions, so that predictions
 * cannot drift from what happens. Tickets may come in any order.
 *
 * A value is *claimed* by each live ticket for it and by each *pending* operation that reads it.
 * An operation is pending while one of its outputs is claimed and could not be had without it.
 * A value with no claim is freed. */
#ifndef RC_WALK_H
#define RC_WALK_H

#include "recoup.h"

typedef struct rc_slot {
    recoup_id maker;
    int32_t claims;
    int32_t uses; /* by the restore under way */
    int32_t pins; /* by tickets that have handed it out */
    bool resident, kept, stored;
    bool again;   /* RECOUP_RECOMPUTE_EACH */
    bool handed;  /* given to the re-run, which skips the operation that made it */
    bool wanting; /* claimed and needing a replay, so its maker is pending */
} rc_slot;

/* One operation to replay. The re-run of the whole block has the id after the last operation. Its
 * inputs are the block's arguments, and then the reusable values that are held. */
typedef struct rc_walk_op {
    recoup_id op;
    const recoup_id *inputs, *outputs;
    int32_t input_count, output_count;
} rc_walk_op;

typedef struct rc_walk_actions {
    /* Runs `op`, keeps the outputs for which rc_walk_lacks is true, and frees the others. */
    recoup_status (*run)(void *context, const rc_walk_op *op);
    recoup_status (*load)(void *context, recoup_id value);
    void (*release)(void *context, recoup_id value); /* from the device */
    void (*discard)(void *context, recoup_id value); /* from its tier */
} rc_walk_actions;

typedef struct rc_walk {
    const recoup_graph *graph;
    const rc_walk_actions *actions;
    void *context;
    rc_slot *slots;
    int32_t *wanted; /* for each operation: how many of its outputs are wanting */
    bool *queued;
    recoup_id *stack, *loads, *rerun_edges;
    rc_walk_op rerun;
    bool retain; /* tickets will be used again, so what is kept or stored stays */
} rc_walk;

/* The graph must not grow afterwards. */
recoup_status rc_walk_init(rc_walk *walk, const recoup_graph *graph, const rc_walk_actions *actions,
                           void *context);
void rc_walk_clear(rc_walk *walk);

/* Starts, or starts over, with values where `fates` puts them, and frees those that nothing claims.
 * `dropped` marks saves whose tickets are gone, and may be NULL. */
void rc_walk_start(rc_walk *walk, const uint8_t *fates, bool rerun, const bool *dropped);

/* Makes a claimed value resident, and pins it. */
recoup_status rc_walk_restore(rc_walk *walk, recoup_id value);
void rc_walk_unpin(rc_walk *walk, recoup_id value);
void rc_walk_add_ticket(rc_walk *walk, recoup_id value);
void rc_walk_drop_ticket(rc_walk *walk, recoup_id value);

/* Frees all that can be restored again. Only valid if `retain` has been set since the start. */
void rc_walk_evict(rc_walk *walk);

static inline bool rc_walk_lacks(const rc_walk *walk, recoup_id value, recoup_id op) {
    const rc_slot *slot = &walk->slots[value];
    return slot->maker == op && !slot->resident && !slot->stored;
}

/* Whether restoring any of the saves that `marked` marks would read `value`. */
bool rc_walk_reads(rc_walk *walk, const bool *marked, recoup_id value);

/* Whether the re-run is handed the results of `op`, and so does not run it. */
bool rc_walk_skips(const rc_walk *walk, recoup_id op);

/* Whether the operation that is making `output` may take over the memory of what it replaces. */
bool rc_walk_may_overwrite(const rc_walk *walk, recoup_id output);

#endif
