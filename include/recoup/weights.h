/* Streams the weights of blocks through a few slots of device memory.
 *
 * Each weight has one *home* in RAM or in a file, from which it is copied to the device. The homes
 * of a block form a *group*, which is copied as a unit. A *window* has the slots, and fetches
 * groups ahead:
 *
 *     for each block, in forward and then in backward:
 *         recoup_window_take(window, group, direction, stream, &slot);
 *         ... the weights lie in that slot, at recoup_group_offset(group, i) ...
 *         recoup_window_give_back(window, slot, stream);
 *     recoup_window_end_pass(window);          after forward, and after backward
 *
 * One thread at a time may use a window, its groups and their homes. Ownership is as in
 * recoup.h. */
#ifndef RECOUP_WEIGHTS_H
#define RECOUP_WEIGHTS_H

#include "recoup.h"

#ifdef __cplusplus
extern "C" {
#endif

/* --- Files ----------------------------------------------------------------------------------- */

/* A file that homes lie in. It stays open until its last home is freed. */
typedef struct recoup_weight_file recoup_weight_file;

/* A checkpoint, which is only read. Takes a copy of `descriptor`; `path` is for messages. */
RECOUP_API recoup_status recoup_weight_file_open(int descriptor, const char *path,
                                                 recoup_weight_file **file);

/* An empty file in `folder`, which vanishes with the process. */
RECOUP_API recoup_status recoup_weight_file_new(const char *folder, recoup_weight_file **file);
RECOUP_API void recoup_weight_file_free(recoup_weight_file *file);

/* --- Homes ----------------------------------------------------------------------------------- */

/* The bytes at recoup_home_data() are the weight. Between passes they may be read and written, and
 * the next pass sees what was written. A home in a file is a private mapping of it, so a write
 * takes memory and leaves the file alone. No home is empty. */
typedef struct recoup_home recoup_home;

/* Ordinary memory, which the caller keeps alive. */
RECOUP_API recoup_status recoup_home_borrow(void *data, size_t bytes, recoup_home **home);

/* Pinned memory for the caller to fill. RECOUP_FULL if the driver refuses. */
RECOUP_API recoup_status recoup_home_pin(int device, size_t bytes, recoup_home **home);

/* A home for bytes that are already in `file`. */
RECOUP_API recoup_status recoup_home_map(recoup_weight_file *file, uint64_t offset, size_t bytes,
                                         recoup_home **home);

/* Maps the same bytes of the file again. Only what has been written to the home takes memory. */
RECOUP_API recoup_status recoup_home_copy(const recoup_home *home, recoup_home **copy);

/* Adds a copy of `data` to a file from recoup_weight_file_new. RECOUP_FULL if it cannot grow. */
RECOUP_API recoup_status recoup_home_write(recoup_weight_file *file, const void *data, size_t bytes,
                                           recoup_home **home);

/* Moves a home from its file to a file from recoup_weight_file_new, with all that was written to
 * the home, so that the written pages no longer take RAM. Its address stays, and a failure changes
 * nothing. Only between passes. Windows cannot replace a mapping in place, and so gives
 * RECOUP_IO. */
RECOUP_API recoup_status recoup_home_rewrite(recoup_home *home, recoup_weight_file *file);

/* A *writable* home, for bytes that change in every step. Its mapping is shared, so a write reaches
 * the file, whose room is reserved now: RECOUP_FULL if there is none. `file` is one from
 * recoup_weight_file_new that has no other kind of home. The home is aligned as `like` is. */
RECOUP_API recoup_status recoup_home_reserve(recoup_weight_file *file, const void *like,
                                             size_t bytes, recoup_home **home);

/* Fills a writable home without making it resident. After RECOUP_IO its bytes are undefined. */
RECOUP_API recoup_status recoup_home_store(recoup_home *home, const void *data);

/* Makes a writable home resident. On Linux, RECOUP_IO where touching its pages would have killed
 * the process (SIGBUS). */
RECOUP_API recoup_status recoup_home_load(recoup_home *home, bool for_writing);

/* Drops a writable home's pages from memory; the file keeps the bytes. Any other home stays as it
 * is. */
RECOUP_API void recoup_home_unload(recoup_home *home);

RECOUP_API void *recoup_home_data(const recoup_home *home);

/* The home lives on while a group has it. */
RECOUP_API void recoup_home_free(recoup_home *home);

/* What memory a range of a private mapping of a file takes, in whole pages. */
typedef struct recoup_pages {
    bool is_known;        /* false where the kernel does not say */
    size_t read_bytes;    /* still equal to the file */
    size_t written_bytes; /* only in memory */
} recoup_pages;

/* With `drop`, the pages that were only read are then dropped from memory. */
RECOUP_API recoup_pages recoup_pages_count(void *data, size_t bytes, bool drop);

/* --- Windows --------------------------------------------------------------------------------- */

typedef struct recoup_window recoup_window;
typedef struct recoup_group recoup_group;

typedef struct recoup_window_host {
    void *context;
    /* Device memory for a slot that is about to be overwritten, or NULL on failure. Nothing may
     * still use that memory, except work queued on the current call's stream or on the stream that
     * gave the slot back. It stays valid until the slot is claimed again or the window is cleared.
     * On the CPU it must be page-aligned. Slots are numbered from 0, without gaps. */
    void *(*claim)(void *context, size_t slot, size_t bytes);
    /* Asked now and then during a long wait, which then ends with RECOUP_HOST. May be NULL. */
    bool (*is_interrupted)(void *context);
} recoup_window_host;

typedef enum recoup_direction { RECOUP_FORWARD, RECOUP_BACKWARD } recoup_direction;

/* For RECOUP_CPU or a CUDA device, with two slots. Copies `host`. */
RECOUP_API recoup_status recoup_window_new(int device, const recoup_window_host *host,
                                           recoup_window **window);

/* Free the window's groups first. */
RECOUP_API void recoup_window_free(recoup_window *window);

/* `count` is at least 1. Further slots are claimed only when all `count` are taken at once. */
RECOUP_API recoup_status recoup_window_set_slots(recoup_window *window, size_t count);

RECOUP_API recoup_status recoup_group_new(recoup_window *window, recoup_home *const *homes,
                                          size_t count, recoup_group **group);

/* Waits if the group is being fetched. */
RECOUP_API void recoup_group_free(recoup_group *group);

/* The bytes that the group needs in a slot, and the offset there of one of its homes. */
RECOUP_API size_t recoup_group_bytes(const recoup_group *group);
RECOUP_API size_t recoup_group_offset(const recoup_group *group, size_t home);

/* The bytes fetched for this group since it was made. Several models may share a window. */
RECOUP_API uint64_t recoup_group_fetched_bytes(const recoup_group *group);

/* A home has been written to in mid-pass, so what has been fetched of the group is out of date. */
RECOUP_API void recoup_group_forget(recoup_group *group);

/* The order in which forward will probably take one model's groups. The window corrects this from
 * the order that it sees. */
RECOUP_API void recoup_groups_order(recoup_group *const *groups, size_t count);

/* Starts fetching `group` and the groups after it, as far as there are free slots. */
RECOUP_API recoup_status recoup_window_expect(recoup_window *window, recoup_group *group,
                                              recoup_direction direction, void *stream);

/* Afterwards work queued on `stream` finds the group in `*slot`, until the slot is given back.
 * RECOUP_IO if a file could not be read, or gave other bytes than before. RECOUP_FULL if the driver
 * refuses to pin the staging buffers, which the first home that is not pinned needs. */
RECOUP_API recoup_status recoup_window_take(recoup_window *window, recoup_group *group,
                                            recoup_direction direction, void *stream, size_t *slot);

/* The slot is given back even if fetching the next group into it fails to start. */
RECOUP_API recoup_status recoup_window_give_back(recoup_window *window, size_t slot, void *stream);

/* Waits until no home is being read. Backward may still use what the slots hold, but the next
 * forward fetches anew. */
RECOUP_API recoup_status recoup_window_end_pass(recoup_window *window);

/* Empties the slots filled in earlier passes. Call it before the backward of any forward but the
 * latest, since the homes may have held other values when those slots were filled. */
RECOUP_API void recoup_window_forget_earlier(recoup_window *window);

/* Ends the pass and empties the slots, whose memory may then be freed. Every slot must have been
 * given back. */
RECOUP_API recoup_status recoup_window_clear(recoup_window *window);

typedef struct recoup_window_info {
    uint64_t fetched_bytes; /* since the window was made */
    double stall_seconds;   /* how long the caller has waited, since the window was made */
    /* How fast weights arrive from homes that are not pinned; a cautious guess until measured. */
    recoup_link link;
} recoup_window_info;

RECOUP_API recoup_window_info recoup_window_describe(const recoup_window *window);

/* --- Plans ----------------------------------------------------------------------------------- */

/* Where a client's weights are. The tensor library moves them between steps, and allocates its
 * slots then. So to a step, both the slots and the weights that stay are part of what is held at
 * its start. */
typedef struct recoup_weights {
    const int64_t
        *block_bytes; /* for each of the first `block_count` blocks: what can be streamed */
    const bool *streamed;
    size_t block_count;
    int32_t slots;
    bool are_pinned;  /* the homes share the link of the client's first tier */
    recoup_link link; /* used unless `are_pinned` */
} recoup_weights;

/* The client's plans then allow for the copies of streamed weights, and its profiles have the
 * weights' sizes. */
RECOUP_API recoup_status recoup_client_set_weights(recoup_client *client,
                                                   const recoup_weights *weights);

typedef struct recoup_weights_request {
    recoup_budget budget; /* of all that is held, or RECOUP_BUDGET_MIN */
    recoup_start start;   /* as it is now */
    int64_t held_bytes;   /* the part of `start.held_bytes` that is streamable weights and slots */
    double growth;        /* of the coming step over the largest so far: at least 1 */
    bool only_if_needed;  /* stream nothing if the budget can be met without streaming */
} recoup_weights_request;

typedef struct recoup_weights_plan {
    bool is_made; /* false, and nothing else is filled, while the client remembers no step */
    bool fits;
    int32_t slots;
    int64_t spare_bytes; /* that the step leaves unused */
} recoup_weights_plan;

/* Chooses which blocks to stream, together with the fates of the values, for the largest step that
 * the client remembers. It keeps the current choice unless another is clearly better. Fills
 * `streamed` for the blocks of recoup_client_set_weights. */
RECOUP_API recoup_status recoup_client_plan_weights(recoup_client *client,
                                                    const recoup_weights_request *request,
                                                    bool *streamed, recoup_weights_plan *plan);

/* What decides how much of the weights may lie on a drive. */
typedef struct recoup_weights_pace {
    double bytes_per_second; /* of weights, that forward goes through; 0 while no step is known */
    int64_t tier_bytes;      /* that the inputs of the largest step's calls would take in tiers */
} recoup_weights_pace;

RECOUP_API recoup_status recoup_client_weights_pace(recoup_client *client,
                                                    recoup_weights_pace *pace);

/* The floor that the client's latest step would have with all weights streamed, in the terms of the
 * client's budget. */
RECOUP_API recoup_status recoup_client_streamed_floor(recoup_client *client,
                                                      const recoup_start *start, int64_t *bytes);

#ifdef __cplusplus
}
#endif
#endif
