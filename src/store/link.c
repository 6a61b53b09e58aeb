/* Small transfers tell the latency and large ones the bandwidth. Fitting one line through both
 * would be ill-conditioned, since a model's values come in only a few sizes. */
#include "store/link.h"

#include "base/memory.h"

enum { LARGE_BYTES = 256 * 1024 };

/* The decay of the moving averages at each transfer: the latest 16 or so count. */
static const double FADE = 15.0 / 16.0;

rc_gauge rc_gauge_guess(double bytes_per_second, double latency_seconds,
                        double compute_seconds_per_byte) {
    return (rc_gauge){.latency_seconds = latency_seconds,
                      .bytes = LARGE_BYTES,
                      .seconds = LARGE_BYTES / bytes_per_second,
                      .compute_seconds = LARGE_BYTES * compute_seconds_per_byte};
}

void rc_gauge_observe(rc_gauge *gauge, size_t bytes, double seconds, double compute_seconds) {
    if (!bytes || !(seconds > 0)) return;
    if (bytes < LARGE_BYTES) {
        double moving_seconds = (double)bytes * gauge->seconds / gauge->bytes;
        double latency_seconds = RC_MAX(seconds - moving_seconds, 0);
        gauge->latency_seconds = (FADE * gauge->latency_seconds) + ((1 - FADE) * latency_seconds);
        return;
    }
    /* A latency that is too high must not make the bandwidth look unlimited. */
    gauge->latency_seconds = RC_MIN(gauge->latency_seconds, seconds / 2);
    gauge->bytes = (FADE * gauge->bytes) + (double)bytes;
    gauge->seconds = (FADE * gauge->seconds) + (seconds - gauge->latency_seconds);
    gauge->compute_seconds = (FADE * gauge->compute_seconds) + compute_seconds;
}

recoup_link rc_link_of(const rc_gauge *out, const rc_gauge *in, size_t capacity_bytes) {
    return (recoup_link){
        .capacity_bytes = capacity_bytes,
        .out_bytes_per_second = out->bytes / out->seconds,
        .in_bytes_per_second = in->bytes / in->seconds,
        .latency_seconds = (out->latency_seconds + in->latency_seconds) / 2,
        .compute_seconds_per_byte =
            (out->compute_seconds + in->compute_seconds) / (out->bytes + in->bytes),
    };
}
