/* How far memory has risen in one stretch of code outside the blocks, such as the loss, at every
 * input size seen so far. The record never expires, and has a fixed size. */
#ifndef RC_RISE_H
#define RC_RISE_H

#include <stdint.h>

enum { RC_OCTAVES = 48 };

/* `size_bytes` stands for the step's shape: it is the size of the preceding hidden state. */
typedef struct rc_rise {
    int64_t size_bytes, bytes;
} rc_rise;

/* The lowest and the highest rise, for each doubling of the size. */
typedef struct rc_rises {
    rc_rise least[RC_OCTAVES], most[RC_OCTAVES];
    int first, end; /* the range of indices that have entries */
} rc_rises;

void rc_rises_add(rc_rises *rises, rc_rise rise);

/* The memory to leave free so that any rise seen so far would fit, scaled to `size_bytes`. */
int64_t rc_rises_room_bytes(const rc_rises *rises, int64_t size_bytes);

#endif
