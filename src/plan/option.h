/* An option is one way to treat one call of a block. To *play* it is to simulate the call's forward
 * and backward under it, which gives its costs. */
#ifndef RC_OPTION_H
#define RC_OPTION_H

#include "base/memory.h"
#include "graph/walk.h"

/* Below any real level of memory, and safe to add to. */
#define RC_NO_BYTES (INT64_MIN / 8)

/* The CPU's time for a replayed operation, beyond its kernel. */
#define RC_REPLAY_OVERHEAD_SECONDS 5e-6

/* The same for an operation of a block that runs its Python again. */
#define RC_RERUN_OVERHEAD_SECONDS 1e-5

/* Smaller values cost more to move than they free. */
enum { RC_LEAST_OFFLOAD_BYTES = 4096 };

typedef struct rc_option {
    uint8_t *fates;
    bool rerun;
    bool skips; /* the re-run is handed the results of some operations */
    recoup_bytes bytes;
    int64_t tier_bytes; /* offloaded, in whole pages */
    int32_t transfer_count;
    /* With each transfer made at the last moment, and waited for: */
    int64_t forward_peak_bytes, exit_bytes, backward_peak_bytes;
    int64_t leftover_bytes; /* still held when the call's backward is over */
    double replay_seconds, replay_flops;
} rc_option;

typedef RC_LIST(rc_option) rc_options;

/* Simulates options of one graph. It counts memory and time at *points*: each operation, the gap
 * after the last operation, and each event of backward. */
typedef struct rc_player {
    const recoup_graph *graph;
    rc_walk walk;
    /* Of the latest play: */
    int64_t *bytes_at;
    double *seconds_at;
    int32_t *loaded_at; /* for each value: the point that needs it back, or RECOUP_NONE */
    int32_t peak_at;    /* in backward */
    bool *idle_at_peak; /* if not NULL, gets the recomputed values that lie idle at the peak */
    int64_t least_peak_bytes; /* if known, `idle_at_peak` is not filled in at points below this */
    /* A play stops once it is over either of these, with the option's costs incomplete. */
    int64_t hopeless_peak_bytes;
    double hopeless_seconds;

    bool *is_saved;
    bool *is_needed;      /* scratch, for each value */
    int64_t *dying_bytes; /* scratch, for each point of forward */
    int32_t *pins_of_save;
    rc_option *option;
    int32_t point;
    int64_t held_bytes;
} rc_player;

recoup_status rc_player_init(rc_player *player, const recoup_graph *graph);
void rc_player_clear(rc_player *player);

static inline int32_t rc_first_event_point(const recoup_graph *graph) {
    return graph->op_count + 1;
}

static inline int32_t rc_point_count(const recoup_graph *graph) {
    return rc_first_event_point(graph) + graph->event_count;
}

/* Corrects `fates`: holds each value that is needed and cannot be recomputed, and stops holding
 * values that are not needed. */
void rc_player_complete(rc_player *player, uint8_t *fates, bool rerun);

/* Fills in the costs of an option whose fates are complete. */
void rc_play(rc_player *player, rc_option *option);

/* Completes and plays a copy of `fates`, and appends it. */
recoup_status rc_options_add(rc_options *options, rc_player *player, const uint8_t *fates,
                             bool rerun);
void rc_options_clear(rc_options *options);

static inline bool rc_is_held(uint8_t fate) {
    return fate == RECOUP_KEEP || fate == RECOUP_OFFLOAD;
}

static inline bool rc_is_worth_moving(const recoup_value *value) {
    return !(value->flags & RECOUP_SHARED) && value->bytes >= RC_LEAST_OFFLOAD_BYTES;
}

static inline int64_t rc_bytes_in_tier(int64_t bytes) { return ((bytes + 4095) / 4096 * 4096); }

#endif
