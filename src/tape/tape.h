/* A tape: the graph of one call of a block, and where each of its values is now.
 *
 * It knows nothing of steps, plans or budgets. Its owner hands it a guide, and reads the result. */
#ifndef RC_TAPE_H
#define RC_TAPE_H

#include "device/meter.h"
#include "device/transfer.h"
#include "graph/graph.h"
#include "tape/guide.h"

typedef enum rc_tape_phase {
    RC_RECORDING,
    RC_WATCHING, /* the call is over, and its caller may still write to something: see watch.c */
    RC_WAITING,  /* for backward, or for another pass of it */
    RC_RETAINED, /* backward has begun, and will come again */
    RC_CONSUMED, /* a backward has begun that frees values as it goes */
    RC_RETIRED,  /* no ticket is left */
} rc_tape_phase;

/* What a tape holds in forward, beyond the saved values that it cannot replay. A *reserve* is a
 * value that backward does not need as things stand, but from which the rest can be replayed. */
typedef enum rc_holding {
    RC_HOLDS_GUIDE,      /* what the guide says; without one, as its rule says */
    RC_HOLDS_LEAN_GUIDE, /* the same, by a guide that was chosen for the lowest peak */
    RC_HOLDS_GUIDE_AND_RESERVES,
    RC_HOLDS_SAVED, /* reserves, and what the guide says; without one, all that is saved */
    RC_HOLDS_LEAST, /* only what replays start from, whatever the guide says */
} rc_holding;

/* What the tape has and knows of one value. */
typedef struct rc_cell {
    rc_place place;
    void *spare;           /* a copy, in case the caller writes to the buffer */
    void *anchor;          /* keeps a shared argument alive while it is measured: see record.c */
    int64_t counted_bytes; /* its part of the tape's `held_bytes` */
    int64_t moving_bytes;  /* its part of the meter's `moving_bytes` */
    int32_t tickets;
    int32_t host_tickets; /* those of them that are the host's own: see recoup_tape_keep */

    /* What happened to it in forward: */
    bool is_source, is_used, is_saved, is_result;
    bool is_read;     /* by an operation that can be replayed */
    bool is_written;  /* by the latest operation that it was given to */
    bool came_shared; /* the host marked it RECOUP_SHARED in this call */

    /* What is to become of it: */
    bool is_held_by_rule;
    bool is_remade_each_use; /* RECOUP_RECOMPUTE_EACH */
    bool is_offloaded_later; /* once the call is over */
    bool is_always_watched;
    bool is_reserve;   /* it stays until backward begins, whether or not anything needs it */
    bool is_unwatched; /* a reserve that the caller may have written to unseen */

    /* How it stands now: */
    bool is_replayable; /* from what is held */
    bool is_lost;       /* its bytes changed while it was held */
    bool is_ours_alone; /* only recoup still holds it */
    bool lacks_anchor;  /* found shared too late to get an `anchor`, but counted as anchored */
    bool is_needed;     /* scratch, for shed.c */
} rc_cell;

typedef enum rc_ticket_state {
    RC_TICKET_UNUSED,
    RC_TICKET_USED,
    RC_TICKET_PUT_BACK, /* this pass has finished with it, and a later pass may use it again */
    RC_TICKET_DROPPED
} rc_ticket_state;

typedef struct rc_ticket {
    rc_ticket_state state;
    bool is_hosts;
    bool has_last_event; /* its drop is recorded; a profile covers one pass, so no event follows */
} rc_ticket;

/* Which values of a block have been watched for writes after a call, and which were written to.
 * Each value has the bit rc_value_bit. */
typedef struct rc_writes {
    uint64_t watched, written;
} rc_writes;

static inline uint64_t rc_value_bit(recoup_id value) {
    return UINT64_C(1) << ((unsigned)value % 64U);
}

typedef struct rc_outgoing {
    recoup_id value;
    rc_moment settle_at;
} rc_outgoing;

typedef struct rc_tape {
    /* From its owner, who keeps all of these alive: */
    rc_device *device;
    rc_tiers *tiers;
    rc_writes *writes;
    rc_meter *meter; /* NULL once its step is over */
    void *host_call;
    rc_rule rule;
    rc_guide guide;
    rc_holding holding;
    bool is_planned;  /* the guide is a plan's, and not a guess */
    bool is_untaped;  /* it keeps all that is saved, and nothing else is looked at */
    bool is_measured; /* it notes when the model's code releases each value */
    bool wants_operations, may_rerun, rerun;

    rc_tape_phase phase;
    bool can_rerun_later; /* it may yet be turned into a re-run, to shed */
    bool has_shed;
    bool has_strayed; /* from its guide */
    recoup_graph graph;
    size_t value_room, op_room, edge_room, save_room, event_room;
    uint64_t signature;           /* a hash of all that it has done, without the sizes */
    RC_LIST(uint64_t) signatures; /* the same, up to each operation */
    RC_LIST(rc_cell) cells;
    RC_LIST(rc_ticket) tickets;
    RC_LIST(recoup_id) living; /* values that the model's code may still hold */
    RC_LIST(rc_outgoing) outgoing;
    int32_t live_tickets, matmuls;
    struct {
        bool is_open;
        bool is_repeatable; /* the host can run it again */
        bool is_replayable; /* and its inputs can be had */
    } op;
    int64_t largest_bytes; /* of its values */
    int64_t held_bytes;    /* that only this tape keeps alive */
    recoup_bytes bytes;
    rc_walk walk;
} rc_tape;

#define RC_GRAPH_ROOM(tape, array, room, count)                                                    \
    ((size_t)(count) <= (tape)->room ||                                                            \
     ((count) <= RC_MAX_COUNT &&                                                                   \
      rc_grow((void *)&(tape)->graph.array, &(tape)->room, (count), sizeof *(tape)->graph.array)))

static inline bool rc_cell_is_held(const rc_cell *cell) {
    return cell->place.buffer || cell->place.parcel;
}

static inline bool rc_tape_has_ticket(const rc_tape *tape, recoup_id ticket) {
    return ticket >= 0 && ticket < tape->graph.save_count &&
           tape->tickets.at[ticket].state != RC_TICKET_DROPPED;
}

static inline bool rc_tape_is_guided(const rc_tape *tape, recoup_id value) {
    return tape->guide.program && !tape->has_strayed &&
           value < tape->guide.program->graph.value_count;
}

/* Whether the tape holds this result for its re-run, which then skips the operation. */
static inline bool rc_tape_hands_to_rerun(const rc_tape *tape, recoup_id value) {
    return tape->rerun && tape->guide.rerun && rc_tape_is_guided(tape, value) &&
           rc_is_held(tape->guide.fates[value]);
}

/* A recoup_fate for each value, from where it is now. The caller frees it. NULL if out of memory.
 */
uint8_t *rc_tape_fates(const rc_tape *tape);

/* Frees all records but the operations and events, which hold what was measured. */
void rc_tape_free_values(rc_tape *tape);
void rc_tape_clear(rc_tape *tape);

/* Asserts that cells, tickets, the walk and the count of bytes agree. For debug builds. */
void rc_tape_check(const rc_tape *tape);

#endif
