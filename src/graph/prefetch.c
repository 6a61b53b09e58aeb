#include "graph/prefetch.h"

#include "base/error.h"

/* A home may be written to between passes, so forward does not use a slot filled in an earlier
 * pass, unless the slot is still in use. Backward does, since it must see the weights that forward
 * saw. */
static bool serves(const rc_weight_slot *slot, const rc_turn *turn, recoup_direction direction) {
    return slot->weights == turn->weights &&
           (direction == RECOUP_BACKWARD || !slot->is_old || slot->takers);
}

/* This and `choose` return SIZE_MAX if there is no such slot. */
static size_t find(const rc_prefetcher *self, const rc_turn *turn, recoup_direction direction) {
    for (size_t i = 0; i < self->slots.count; i++)
        if (serves(&self->slots.at[i], turn, direction)) return i;
    return SIZE_MAX;
}

static bool serves_any(const rc_weight_slot *slot, const rc_turn *first, size_t count,
                       recoup_direction direction) {
    for (size_t i = 0; first && i < count; i++, first = first->next[direction])
        if (serves(slot, first, direction)) return true;
    return false;
}

/* An empty slot, or else the least recently used slot that the next `count` turns do not need. */
static size_t choose(const rc_prefetcher *self, const rc_turn *first, size_t count,
                     recoup_direction direction) {
    size_t chosen = SIZE_MAX;
    for (size_t i = 0; i < self->slot_count; i++) {
        if (i == self->slots.count) return i;
        const rc_weight_slot *slot = &self->slots.at[i];
        if (slot->takers) continue;
        if (!slot->weights) return i;
        if (serves_any(slot, first, count, direction)) continue;
        if (chosen == SIZE_MAX || slot->used_at < self->slots.at[chosen].used_at) chosen = i;
    }
    return chosen;
}

static recoup_status fill(rc_prefetcher *self, size_t index, rc_turn *turn) {
    if (index == self->slots.count && !RC_PUSH(self->slots, (rc_weight_slot){0}))
        return rc_no_memory();
    RC_TRY(self->fill(self, index, turn));
    rc_weight_slot *slot = &self->slots.at[index];
    *slot = (rc_weight_slot){.weights = turn->weights, .used_at = ++self->uses, .copy = slot->copy};
    return RECOUP_OK;
}

recoup_status rc_prefetch(rc_prefetcher *self, rc_turn *first, recoup_direction direction) {
    rc_turn *turn = first;
    for (size_t i = 0; turn && i < self->slot_count; i++, turn = turn->next[direction]) {
        if (find(self, turn, direction) != SIZE_MAX) continue;
        size_t index = choose(self, first, self->slot_count, direction);
        /* Failing that, take a slot that only a later turn needs. */
        if (index == SIZE_MAX) index = choose(self, first, i, direction);
        if (index == SIZE_MAX) break;
        RC_TRY(fill(self, index, turn));
    }
    return RECOUP_OK;
}

recoup_status rc_prefetch_for_turn(rc_prefetcher *self, rc_turn *turn, recoup_direction direction,
                                   size_t *slot) {
    RC_TRY(rc_prefetch(self, turn, direction));
    size_t index = find(self, turn, direction);
    if (index == SIZE_MAX) {
        for (index = 0; index < self->slots.count && self->slots.at[index].takers;) index++;
        RC_TRY(fill(self, index, turn));
    }
    self->slots.at[index].used_at = ++self->uses;
    *slot = index;
    return RECOUP_OK;
}
