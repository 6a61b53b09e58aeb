/* The homes of one block, and where each goes in a slot. */
#ifndef RC_GROUP_H
#define RC_GROUP_H

#include "weights/home.h"

typedef struct rc_member {
    recoup_home *home;
    size_t offset; /* of the weight's first byte */
} rc_member;

struct recoup_group {
    recoup_window *window;
    rc_member *members;
    size_t count;
    size_t room_bytes, weight_bytes, unpinned_bytes;
    uint64_t fetched_bytes;
    recoup_group *next[2]; /* what is likely to be taken after it, by recoup_direction */
};

/* On the CPU a file is read straight into the slot, so each home gets whole pages there. */
recoup_status rc_group_new(recoup_home *const *homes, size_t count, bool for_cpu,
                           recoup_group **group);
void rc_group_free(recoup_group *group);

#endif
