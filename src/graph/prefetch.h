/* Which block's weights go into which slot, and when. Training (store/window.c) and the planner's
 * simulator (plan/slots.c) both follow this rule, so a plan predicts the loads that a step makes.
 *
 * With N slots, the slots should hold the weights of the next N turns. A slot is refilled only when
 * such a turn's weights are missing, so the last weights of forward are still there for backward.
 * Memory is therefore fixed by the number of slots, and not by timing. */
#ifndef RC_PREFETCH_H
#define RC_PREFETCH_H

#include "base/memory.h"
#include "recoup/weights.h"

/* A block's use of its weights. */
typedef struct rc_turn {
    const void *weights;     /* the same for all turns of one block */
    struct rc_turn *next[2]; /* what is likely to follow, by recoup_direction */
} rc_turn;

typedef struct rc_weight_slot {
    const void *weights; /* NULL while it is empty */
    size_t takers;       /* current users, counted by the owner; a slot in use is never refilled */
    bool is_old;         /* the owner sets it when the pass that filled the slot ends */
    uint64_t used_at;
    void *copy; /* for the owner's record of the load */
} rc_weight_slot;

/* The owner fills in `fill` and `slot_count`, and frees `slots.at`. */
typedef struct rc_prefetcher {
    /* Starts loading the turn's weights into a slot. */
    recoup_status (*fill)(struct rc_prefetcher *self, size_t slot, rc_turn *turn);
    size_t slot_count;
    RC_LIST(rc_weight_slot) slots; /* the slots that have been filled so far */
    uint64_t uses;
} rc_prefetcher;

/* Fills slots for the turns from `first` on, which may be NULL. Call it when a turn has ended. */
recoup_status rc_prefetch(rc_prefetcher *self, rc_turn *first, recoup_direction direction);

/* Prefetches as a turn begins, and sets its `*slot`. If every slot is taken, a slot is added. */
recoup_status rc_prefetch_for_turn(rc_prefetcher *self, rc_turn *turn, recoup_direction direction,
                                   size_t *slot);

#endif
