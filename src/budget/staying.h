/* Rules for the weights that stay on a device: when to ask the planner (step/weights.c) again, and
 * how models share the room. */
#ifndef RC_STAYING_H
#define RC_STAYING_H

#include <stdbool.h>
#include <stdint.h>

/* A step is planned as at most this many times the largest so far. */
enum { RC_MOST_GROWTH = 1000 };

/* Decides before which steps a model's weights are planned again. Zero it to begin. */
typedef struct rc_replanning {
    long long steps, planned_steps;             /* steps finished: by now, and at the latest plan */
    long long input_bytes, largest_input_bytes; /* of the coming step, and of the finished steps */
    bool is_due, knows_room;
    int64_t room_bytes; /* for weights and values, in the first step after the latest plan */
} rc_replanning;

/* How much larger the coming step is than any before: at least 1. */
double rc_replanning_growth(const rc_replanning *self);

/* Returns whether to plan now, and then counts the plan as made. `block_bytes` is the size of the
 * largest block, and `streams` says whether any block is streamed. */
bool rc_replanning_take_turn(rc_replanning *self, int64_t room_bytes, int64_t block_bytes,
                             bool streams);
void rc_replanning_end_step(rc_replanning *self);

/* The share of its weights that each model keeps, where models with `total_bytes` of weights share
 * `room_bytes`. If not all fit, the slots, of `block_bytes` each, are subtracted first. */
double rc_staying_share(int64_t room_bytes, int64_t total_bytes, int64_t block_bytes);

/* Call it for each block in order, with `*credit_bytes` starting at 0. At most `share` of the bytes
 * stay, in evenly spaced blocks, so that there is time to fetch the blocks in between. */
bool rc_block_stays(double *credit_bytes, double share, int64_t block_bytes);

#endif
