/* A rise seen at a small size is assumed to grow in proportion, until a larger size has been
 * measured. That tells a weight's gradient, which stays the same, from a loss, which grows. */
#include "history/rise.h"

#include "base/memory.h"

/* A rise is unusual if it is over this many times a lowest rise, scaled up to the same size. */
#define UNUSUAL 1.5
/* Identical steps still differ a little, so this share of a rise counts as the same rise. */
#define ALIKE 0.9

void rc_rises_add(rc_rises *rises, rc_rise rise) {
    rise = (rc_rise){RC_MAX(rise.size_bytes, 1), RC_MAX(rise.bytes, 0)};
    int octave = 0;
    while (octave + 1 < RC_OCTAVES && ((uint64_t)rise.size_bytes >> (octave + 1U))) octave++;
    rises->first = rises->end ? RC_MIN(rises->first, octave) : octave;
    rises->end = RC_MAX(rises->end, octave + 1);
    rc_rise *least = &rises->least[octave];
    rc_rise *most = &rises->most[octave];
    if (!least->size_bytes || rise.bytes < least->bytes) *least = rise;
    if (rise.bytes > most->bytes ||
        (rise.bytes == most->bytes && rise.size_bytes > most->size_bytes) || !most->size_bytes)
        *most = rise;
}

static double grown_bytes(rc_rise rise, int64_t size_bytes) {
    return (double)rise.bytes * RC_MAX((double)size_bytes / (double)rise.size_bytes, 1);
}

static bool is_unusual(const rc_rises *rises, rc_rise rise) {
    for (int i = rises->first; i < rises->end; i++)
        if (rises->least[i].size_bytes &&
            (double)rise.bytes > UNUSUAL * grown_bytes(rises->least[i], rise.size_bytes))
            return true;
    return false;
}

static bool was_seen_larger(const rc_rises *rises, int octave) {
    rc_rise rise = rises->most[octave];
    bool is_odd = is_unusual(rises, rise);
    for (int i = octave + 1; i < rises->end; i++) {
        rc_rise larger = rises->most[i];
        if (larger.size_bytes && (double)larger.bytes >= ALIKE * (double)rise.bytes &&
            (!is_odd || is_unusual(rises, larger)))
            return true;
    }
    return false;
}

int64_t rc_rises_room_bytes(const rc_rises *rises, int64_t size_bytes) {
    double room_bytes = 0;
    for (int i = rises->first; i < rises->end; i++) {
        rc_rise rise = rises->most[i];
        if (!rise.size_bytes) continue;
        double bytes = grown_bytes(rise, size_bytes);
        if (bytes > room_bytes && was_seen_larger(rises, i)) bytes = (double)rise.bytes;
        room_bytes = RC_MAX(room_bytes, bytes);
    }
    return (int64_t)RC_MIN(room_bytes, 1e17);
}
