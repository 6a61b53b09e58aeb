#include "budget/counters.h"

#include "base/memory.h"
#include "budget/margins.h"

int64_t rc_card_unused_bytes(const rc_card *card, const rc_counters *now) {
    int64_t bytes = card->unused_bytes;
    if (card->is_integrated) /* its driver counts the page cache as used */
        bytes = RC_MAX(card->free_ram_bytes - (int64_t)(RC_HOSTS_SHARE * card->total_bytes), 0);
    else if (card->has_grant)
        bytes = RC_MIN(bytes, (int64_t)(RC_SAFE_GRANT_SHARE * card->granted_bytes) -
                                  RC_MAX(card->used_grant_bytes, now->reserved_bytes));
    return RC_MIN(bytes, card->total_bytes);
}

rc_card_room rc_card_room_of(const rc_card *card, const rc_counters *now) {
    int64_t reachable_bytes = rc_card_unused_bytes(card, now) + now->reserved_bytes;
    int64_t outside_bytes = RC_MAX(card->total_bytes - reachable_bytes, 0);
    int64_t context_bytes = RC_MIN(outside_bytes, RC_MOST_CONTEXT_BYTES);
    /* cudaMallocAsync reports a share so far above 1 that the product would overflow. */
    int64_t allowed_bytes = (int64_t)(RC_MIN(card->allowed_share, 1) * card->total_bytes);
    int64_t taken_bytes = RC_MIN(now->allocated_bytes + now->private_bytes, now->reserved_bytes);
    return (rc_card_room){.held_bytes = taken_bytes + context_bytes,
                          .free_bytes =
                              RC_MAX(RC_MIN(reachable_bytes, allowed_bytes) - taken_bytes, 0),
                          .foreign_bytes = outside_bytes - context_bytes};
}

/* A sum that has fallen was reset by the user. */
static int64_t added(int64_t last_sum, int64_t sum) {
    return sum >= last_sum ? sum - last_sum : sum;
}

recoup_memory rc_readings_take(rc_readings *readings, int64_t collected_bytes,
                               const rc_counters *now) {
    rc_counters last = readings->last;
    int64_t least = RC_MAX(last.allocated_bytes, now->allocated_bytes);
    /* A peak that has risen, or that the user has reset, was reached since the last reading. */
    if (now->peak_bytes != last.peak_bytes) least = RC_MAX(least, now->peak_bytes);
    int64_t grown_bytes = added(last.summed_reserved_bytes, now->summed_reserved_bytes);
    int64_t most = RC_MAX(last.reserved_bytes + grown_bytes, now->reserved_bytes);
    if (now->summed_bytes)
        most = RC_MIN(most, last.allocated_bytes + added(last.summed_bytes, now->summed_bytes));
    most = RC_MAX(RC_MIN(most, now->peak_bytes), least);
    int64_t now_bytes = now->allocated_bytes + collected_bytes;
    recoup_memory memory = {.now_bytes = now_bytes,
                            .most_bytes = RC_MAX(most + readings->offset_bytes, now_bytes),
                            .least_bytes = RC_MAX(least + readings->offset_bytes, now_bytes)};
    readings->last = *now;
    readings->offset_bytes = collected_bytes;
    return memory;
}

void rc_readings_note_collection(rc_readings *readings, const rc_counters *now, bool begins) {
    if (begins)
        readings->before_collection_bytes = now->allocated_bytes;
    else
        readings->collected_bytes +=
            RC_MAX(readings->before_collection_bytes - now->allocated_bytes, 0);
}
