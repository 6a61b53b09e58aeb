/* Turns what a caching allocator and its driver count into what is held, what is free, and how high
 * memory has peaked. Nothing here resets a counter, since the user may be reading them too. */
#ifndef RC_COUNTERS_H
#define RC_COUNTERS_H

#include "recoup.h"

/* As torch.cuda.memory_stats has them. cudaMallocAsync fills in only the first three. */
typedef struct rc_counters {
    int64_t allocated_bytes, peak_bytes, reserved_bytes;
    int64_t summed_bytes, summed_reserved_bytes; /* running totals of allocations and of segments */
    int64_t inactive_split_bytes; /* free in segments that are partly used; 0 for expandable ones */
    int64_t pending_bytes;        /* freed, but another stream may still use it, as under FSDP */
    int64_t private_bytes;        /* reserved for CUDA graphs and the like */
    int64_t retries, ooms;
} rc_counters;

/* What the driver and the system say of a GPU. */
typedef struct rc_card {
    int64_t unused_bytes, total_bytes;
    double allowed_share; /* as set_per_process_memory_fraction has set it */
    bool is_integrated;   /* the GPU shares the CPU's RAM */
    bool spills;          /* a full card moves memory to RAM, and fails no allocation */
    bool has_grant;       /* Windows grants each process a part of the card, unknown to CUDA */
    int64_t free_ram_bytes, granted_bytes, used_grant_bytes;
} rc_card;

typedef struct rc_card_room {
    int64_t held_bytes, free_bytes; /* the allocator's idle cache counts as free */
    int64_t foreign_bytes;          /* of other processes */
} rc_card_room;

/* What the driver can still give this process. Negative once the process has passed its grant. */
int64_t rc_card_unused_bytes(const rc_card *card, const rc_counters *now);
rc_card_room rc_card_room_of(const rc_card *card, const rc_counters *now);

/* The state that turns counters into results for recoup_host's `read_memory`. Start with it zeroed,
 * and ignore the first result. */
typedef struct rc_readings {
    rc_counters last;
    int64_t before_collection_bytes;
    /* Freed by garbage collections: up to now, and up to the reading `last`. */
    long long collected_bytes, offset_bytes;
} rc_readings;

/* `collected_bytes` is `readings->collected_bytes` from before `now` was read, as a garbage
 * collection can begin during that reading. The bounds on the peak are equal when the allocator's
 * own peak has risen. */
recoup_memory rc_readings_take(rc_readings *readings, int64_t collected_bytes,
                               const rc_counters *now);

/* Call it before and after a garbage collection. Later readings count the freed memory as still in
 * use, or the step would seem to need that much less, and the next step would overshoot. */
void rc_readings_note_collection(rc_readings *readings, const rc_counters *now, bool begins);

#endif
