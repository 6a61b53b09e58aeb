#include "store/space.h"

#include "base/error.h"

#include <string.h>

static uint64_t end_of(rc_extent extent) { return extent.offset + extent.bytes; }

static void remove_holes(rc_space *space, size_t first, size_t count) {
    rc_extent *at = space->holes.at + first;
    space->holes.count -= count;
    memmove(at, at + count, (space->holes.count - first) * sizeof *at);
}

static void merge_with_next(rc_space *space, size_t index) {
    rc_extent *hole = &space->holes.at[index];
    if (index + 1 == space->holes.count || end_of(hole[0]) != hole[1].offset) return;
    hole[0].bytes += hole[1].bytes;
    remove_holes(space, index + 1, 1);
}

static void insert_hole(rc_space *space, rc_extent extent) {
    rc_extent *holes = space->holes.at;
    size_t index = space->holes.count++;
    for (; index > 0 && holes[index - 1].offset > extent.offset; index--)
        holes[index] = holes[index - 1];
    holes[index] = extent;
    space->free_bytes += extent.bytes;
    merge_with_next(space, index);
    if (index > 0) merge_with_next(space, index - 1);
}

static bool reserve_one_more(rc_space *space) {
    return RC_RESERVE(space->holes, space->holes.count + space->taken_count + 1);
}

recoup_status rc_space_add(rc_space *space, rc_extent extent) {
    if (!reserve_one_more(space)) return rc_no_memory();
    if (extent.bytes) insert_hole(space, extent);
    return RECOUP_OK;
}

recoup_status rc_space_take(rc_space *space, size_t bytes, rc_extents *extents) {
    *extents = (rc_extents){0};
    if (!bytes) return RECOUP_OK;
    if (bytes > space->free_bytes) return rc_fail(RECOUP_FULL, "no room for %zu bytes", bytes);
    if (!reserve_one_more(space)) return rc_no_memory();

    rc_extent *holes = space->holes.at;
    size_t last = 0;
    size_t last_bytes = bytes;
    while (last_bytes > holes[last].bytes) last_bytes -= holes[last++].bytes;

    extents->at = rc_duplicate(holes, last + 1, sizeof *holes);
    if (!extents->at) return rc_no_memory();
    extents->count = last + 1;
    extents->at[last].bytes = last_bytes;

    holes[last].offset += last_bytes;
    holes[last].bytes -= last_bytes;
    remove_holes(space, 0, holes[last].bytes ? last : last + 1);
    space->free_bytes -= bytes;
    space->taken_count += extents->count;
    return RECOUP_OK;
}

recoup_status rc_space_take_whole(rc_space *space, size_t bytes, rc_extent *extent) {
    if (!reserve_one_more(space)) return rc_no_memory();
    for (size_t i = 0; i < space->holes.count; i++) {
        rc_extent *hole = &space->holes.at[i];
        if (hole->bytes < bytes) continue;
        *extent = (rc_extent){hole->offset, bytes};
        *hole = (rc_extent){end_of(*extent), hole->bytes - bytes};
        if (!hole->bytes) remove_holes(space, i, 1);
        space->free_bytes -= bytes;
        space->taken_count++;
        return RECOUP_OK;
    }
    return rc_fail(RECOUP_FULL, "no room for %zu bytes", bytes);
}

void rc_space_give_whole(rc_space *space, rc_extent extent) {
    insert_hole(space, extent);
    space->taken_count--;
}

void rc_space_give(rc_space *space, rc_extents *extents) {
    for (size_t i = 0; i < extents->count; i++) rc_space_give_whole(space, extents->at[i]);
    rc_free(extents->at);
    *extents = (rc_extents){0};
}

uint64_t rc_space_end(const rc_space *space, uint64_t limit) {
    if (!space->holes.count) return limit;
    rc_extent last = space->holes.at[space->holes.count - 1];
    return end_of(last) == limit ? last.offset : limit;
}

void rc_space_clear(rc_space *space) {
    rc_free(space->holes.at);
    *space = (rc_space){0};
}
