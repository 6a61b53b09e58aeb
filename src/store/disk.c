/* The disk tier: one file, and one lane (a thread, see lane.h) for each direction. A lane touches
 * only its parcel and the file; the caller's thread does all the bookkeeping. */
#include "base/checksum.h"
#include "store/file.h"
#include "store/lane.h"

#include <string.h>

/* Also the size of the pieces that are checksummed, so that both ways of reading agree. */
enum { BOUNCE_BYTES = 1024 * 1024 };

/* A smaller value goes wholly through the bounce buffer: copying it costs little, and it can then
 * come back at any address. */
enum { LEAST_BODY_BYTES = 256 * 1024 };

typedef struct disk_tier {
    recoup_tier tier;
    rc_file *file;
    rc_lane lanes[RC_DIRECTIONS];
    char *bounces; /* on the CPU, one for each lane; they take no memory until they are used */
} disk_tier;

typedef struct disk_parcel {
    rc_parcel parcel;
    rc_file *file;
    rc_extents extents;
    rc_trip trip;
    size_t head_bytes;         /* on the CPU, when it was put */
    uint64_t checksum;         /* of what the latest transfer has moved so far */
    uint64_t written_checksum; /* of the put */
} disk_parcel;

/* --- On a lane, for the CPU ------------------------------------------------------------------ */

/* Large values are written without a copy in RAM. Direct I/O moves whole pages, but a span starts
 * anywhere. So the whole pages inside the span, its *body*, are written first. The *head* and
 * *tail* around the body follow, joined in a page-aligned bounce buffer. If a value comes back to
 * another offset within a page, its body passes through that buffer too. */

static size_t bytes_to_next_page(const void *address) {
    return (RC_PAGE_BYTES - ((uintptr_t)address % RC_PAGE_BYTES)) % RC_PAGE_BYTES;
}

static void chain_checksum(uint64_t *checksum, rc_part part) {
    for (size_t at = 0; at < part.bytes; at += BOUNCE_BYTES)
        *checksum = rc_checksum(*checksum, (char *)part.data + at,
                                RC_MIN(part.bytes - at, (size_t)BOUNCE_BYTES));
}

static recoup_status move_pages(disk_parcel *value, size_t skip_bytes, rc_part body,
                                rc_part edges) {
    rc_direction direction = value->parcel.direction;
    if (direction == RC_IN)
        RC_TRY(rc_file_move(value->file, RC_IN, &value->extents, skip_bytes, body, edges));
    /* An outgoing value is checksummed before the write, while the value may still be in the
     * processor's cache. */
    chain_checksum(&value->checksum, body);
    chain_checksum(&value->checksum, edges);
    if (direction == RC_IN) return RECOUP_OK;
    return rc_file_move(value->file, RC_OUT, &value->extents, skip_bytes, body, edges);
}

static recoup_status bounce_body_in(disk_parcel *value, char *bounce, rc_part body) {
    for (size_t at = 0; at < body.bytes; at += BOUNCE_BYTES) {
        rc_part piece = {bounce, RC_MIN(body.bytes - at, (size_t)BOUNCE_BYTES)};
        RC_TRY(move_pages(value, at, piece, (rc_part){0}));
        memcpy((char *)body.data + at, bounce, piece.bytes);
    }
    return RECOUP_OK;
}

static recoup_status carry_on_cpu(disk_parcel *value, char *bounce) {
    rc_span span = value->parcel.span;
    bool goes_out = value->parcel.direction == RC_OUT;
    bool has_body = span.bytes >= LEAST_BODY_BYTES;
    if (goes_out) value->head_bytes = has_body ? bytes_to_next_page(span.data) : 0;
    size_t head_bytes = value->head_bytes;
    size_t body_bytes = has_body ? rc_round_down(span.bytes - head_bytes, RC_PAGE_BYTES) : 0;
    size_t tail_bytes = span.bytes - head_bytes - body_bytes;
    char *head = span.data;
    char *tail = head + head_bytes + body_bytes;
    rc_part body = {head + head_bytes, body_bytes};
    rc_part edges = {bounce, value->parcel.room_bytes - body_bytes};

    if (goes_out) {
        memcpy(bounce, head, head_bytes);
        memcpy(bounce + head_bytes, tail, tail_bytes);
        memset(bounce + head_bytes + tail_bytes, 0, edges.bytes - head_bytes - tail_bytes);
    } else if (bytes_to_next_page(body.data)) {
        RC_TRY(bounce_body_in(value, bounce, body));
        body.bytes = 0;
    }
    RC_TRY(move_pages(value, body_bytes - body.bytes, body, edges));
    if (!goes_out) {
        memcpy(head, bounce, head_bytes);
        memcpy(tail, bounce + head_bytes, tail_bytes);
    }
    return RECOUP_OK;
}

/* --- On a lane, for CUDA and for both -------------------------------------------------------- */

static recoup_status file_piece(void *context, rc_piece piece, char *buffer) {
    disk_parcel *value = context;
    RC_TRY(
        rc_file_move_piece(value->file, value->parcel.direction, &value->extents, piece, buffer));
    value->checksum = rc_checksum(value->checksum, buffer, piece.bytes);
    return RECOUP_OK;
}

static recoup_status carry_on_cuda(disk_parcel *value, rc_staging *staging) {
    RC_TRY(rc_staging_copy(staging, &(rc_staged_copy){.direction = value->parcel.direction,
                                                      .device = value->parcel.span.data,
                                                      .bytes = value->parcel.span.bytes,
                                                      .move = file_piece,
                                                      .context = value}));
    return rc_staging_await(staging);
}

static recoup_status carry(void *context) {
    disk_parcel *value = context;
    if (!value->parcel.span.bytes) return RECOUP_OK;
    rc_direction direction = value->parcel.direction;
    disk_tier *disk = (disk_tier *)value->parcel.tier;
    value->checksum = 0;
    RC_TRY(disk->bounces ? carry_on_cpu(value, disk->bounces + ((size_t)direction * BOUNCE_BYTES))
                         : carry_on_cuda(value, &disk->lanes[direction].staging));
    if (direction == RC_OUT) value->written_checksum = value->checksum;
    if (value->checksum == value->written_checksum) return RECOUP_OK;
    return rc_file_changed(value->file, "a value", value->parcel.span.bytes);
}

/* --- On the caller's thread ------------------------------------------------------------------ */

static recoup_status disk_start(recoup_tier *tier, rc_parcel *base) {
    disk_tier *disk = (disk_tier *)tier;
    disk_parcel *parcel = (disk_parcel *)base;
    if (base->direction == RC_OUT) {
        parcel->file = disk->file;
        parcel->trip =
            (rc_trip){.carry = carry, .context = parcel, .timed_bytes = base->room_bytes};
        RC_TRY(rc_space_take(&disk->file->space, base->room_bytes, &parcel->extents));
    }
    return rc_trip_start(&parcel->trip, &disk->lanes[base->direction], base->span.stream);
}

static void disk_refresh(recoup_tier *tier) {
    disk_tier *disk = (disk_tier *)tier;
    size_t limit_bytes = disk->file->limit_bytes;
    tier->capacity_bytes = RC_MIN(tier->capacity_bytes, limit_bytes);
    /* On a GPU, weights streamed from this drive keep it busy, and unlike values they do not wear
     * it out. So if the drive has weights, all its room for values counts as scarce. */
    if (disk->lanes->is_cuda) tier->scarce_bytes = tier->aside_bytes ? tier->capacity_bytes : 0;
    tier->buffered = disk->file->mode == RC_FILE_BUFFERED;
}

static recoup_status disk_settle(recoup_tier *tier, rc_parcel *base, void *stream) {
    (void)stream;
    recoup_status status = rc_trip_finish(&((disk_parcel *)base)->trip);
    if (status != RECOUP_OK) disk_refresh(tier);
    return status;
}

static bool disk_await_briefly(recoup_tier *tier, rc_parcel *base) {
    (void)tier;
    return rc_trip_await_briefly(&((disk_parcel *)base)->trip);
}

static void disk_call_off(recoup_tier *tier) {
    disk_tier *disk = (disk_tier *)tier;
    disk->file->is_halted = true;
    for (int i = 0; i < RC_DIRECTIONS; i++) rc_worker_drain(disk->lanes[i].worker);
    disk->file->is_halted = false;
}

static void disk_discard(recoup_tier *tier, rc_parcel *base) {
    disk_parcel *parcel = (disk_parcel *)base;
    rc_space_give(&((disk_tier *)tier)->file->space, &parcel->extents);
    rc_trip_clear(&parcel->trip);
}

static void disk_destroy(recoup_tier *tier) {
    disk_tier *disk = (disk_tier *)tier;
    for (int i = 0; i < RC_DIRECTIONS; i++) rc_lane_close(&disk->lanes[i]);
    if (disk->bounces) rc_os_free(disk->bounces, (size_t)RC_DIRECTIONS * BOUNCE_BYTES);
    recoup_weight_file_free(disk->file);
    rc_free(disk);
}

static const rc_backend disk_backend = {
    .name = "disk",
    .parcel_bytes = sizeof(disk_parcel),
    .put = disk_start,
    .get = disk_start,
    .settle = disk_settle,
    .await_briefly = disk_await_briefly,
    .call_off = disk_call_off,
    .discard = disk_discard,
    .refresh = disk_refresh,
    .destroy = disk_destroy,
};

static size_t choose_capacity(size_t wanted_bytes, size_t available_bytes, int ranks) {
    /* The other half is for the run's checkpoints and logs. */
    if (wanted_bytes == RECOUP_AUTO_CAPACITY) return available_bytes / 2 / (size_t)ranks;
    return RC_MIN(wanted_bytes, available_bytes);
}

static recoup_status build(disk_tier *disk, const char *folder, int device, size_t capacity_bytes,
                           int ranks) {
    recoup_tier *tier = &disk->tier;
    rc_tier_init(tier, &disk_backend, RC_PAGE_BYTES);
    RC_TRY(recoup_weight_file_new(folder, &disk->file));
    tier->capacity_bytes = choose_capacity(capacity_bytes, disk->file->available_bytes, ranks);
    for (int i = 0; i < RC_DIRECTIONS; i++) {
        rc_lane *lane = &disk->lanes[i];
        RC_TRY(rc_lane_open(lane, i == RC_OUT ? "recoup-write" : "recoup-read", device,
                            &tier->gauges[i]));
        /* Later, homes or the host tier may have pinned all that the driver allows. */
        if (lane->is_cuda) RC_TRY(RC_IN_CONTEXT(&lane->cuda, rc_staging_pin(&lane->staging)));
    }
    if (device != RECOUP_CPU) return RECOUP_OK;
    disk->bounces = rc_os_allocate((size_t)RC_DIRECTIONS * BOUNCE_BYTES);
    return disk->bounces ? RECOUP_OK : rc_no_memory();
}

recoup_status recoup_disk_tier_new(const char *folder, int device, size_t capacity_bytes, int ranks,
                                   recoup_tier **tier) {
    if (!tier) return rc_fail(RECOUP_INVALID, "the disk tier needs somewhere to be returned");
    *tier = NULL;
    if (!folder) return rc_fail(RECOUP_INVALID, "the disk tier needs a folder");
    if (device < RECOUP_CPU) return rc_fail(RECOUP_INVALID, "%d is not a device", device);
    if (ranks < 1) return rc_fail(RECOUP_INVALID, "ranks must be at least 1, not %d", ranks);

    disk_tier *disk = NULL;
    if (!RC_NEW(disk, 1)) return rc_no_memory();
    recoup_status status = build(disk, folder, device, capacity_bytes, ranks);
    if (status != RECOUP_OK) {
        disk_destroy(&disk->tier);
        return status;
    }
    *tier = &disk->tier;
    return RECOUP_OK;
}
