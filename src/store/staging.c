#include "store/staging.h"

#include "base/error.h"
#include "store/host_memory.h"

#include <string.h>

/* --- The CPU's half of a piece --------------------------------------------------------------- */

/* A memcpy for the driver's thread to run. A dead context never calls back, so the staging's list
 * owns this struct, and the callback does not free it. */
struct rc_queued_move {
    void *to;
    const void *from;
    size_t bytes;
    atomic_bool is_queued;
    rc_queued_move *next;
};

static void run_move(void *argument) {
    rc_queued_move *move = argument;
    memcpy(move->to, move->from, move->bytes);
    atomic_store(&move->is_queued, false);
}

static recoup_status queue_move(rc_staging *self, void *to, const void *from, size_t bytes,
                                rc_stream stream) {
    rc_queued_move *move = self->oldest;
    if (move && !atomic_load(&move->is_queued)) {
        self->oldest = move->next;
    } else if (!RC_NEW(move, 1)) {
        return rc_no_memory();
    }
    *move = (rc_queued_move){to, from, bytes, true, NULL};
    *(self->oldest ? &self->newest->next : &self->oldest) = move;
    self->newest = move;
    recoup_status status = RC_CUDA(self->cuda, cuLaunchHostFunc, stream, run_move, move);
    if (status != RECOUP_OK) atomic_store(&move->is_queued, false);
    return status;
}

static recoup_status await_buffer(rc_staging *self, size_t buffer) {
    if (self->is_busy[buffer])
        RC_TRY(RC_CUDA(self->cuda, cuEventSynchronize, self->events[buffer]));
    self->is_busy[buffer] = false;
    return RECOUP_OK;
}

/* --- The loop -------------------------------------------------------------------------------- */

/* A piece, with the buffer and the stream that it goes through. */
typedef struct route {
    rc_piece piece;
    size_t buffer;
    char *pages;
    rc_stream stream;
} route;

/* A queued move holds up its stream, so in a copy with `host` each buffer has its own stream. */
static route route_of(const rc_staging *self, const rc_staged_copy *copy, size_t index) {
    size_t buffer = (self->first_buffer + index) % RC_BUFFERS;
    return (route){rc_piece_of(copy->lead_bytes, copy->bytes, self->buffer_bytes, index), buffer,
                   self->buffers + (buffer * self->buffer_bytes),
                   copy->host && buffer ? self->second_stream : self->stream};
}

static recoup_status move_on_host(rc_staging *self, const rc_staged_copy *copy, route way) {
    if (copy->move) {
        RC_TRY(await_buffer(self, way.buffer));
        return copy->move(copy->context, way.piece, way.pages);
    }
    char *host = copy->host + way.piece.start;
    char *pinned = way.pages + way.piece.skip_bytes;
    return copy->direction == RC_IN ? queue_move(self, pinned, host, way.piece.bytes, way.stream)
                                    : queue_move(self, host, pinned, way.piece.bytes, way.stream);
}

static recoup_status cross_link(rc_staging *self, const rc_staged_copy *copy, route way) {
    rc_stopwatch *watch = way.piece.start ? NULL : copy->watch;
    if (watch) rc_stopwatch_start(watch, self->cuda, way.stream);
    RC_TRY(rc_cuda_copy(self->cuda, copy->direction, way.pages + way.piece.skip_bytes,
                        copy->device + way.piece.start, way.piece.bytes, way.stream));
    if (watch) rc_stopwatch_stop(watch, self->cuda, way.stream, way.piece.bytes);
    if (!copy->move) return RECOUP_OK;
    RC_TRY(rc_cuda_record(self->cuda, &self->events[way.buffer], RC_TO_SLEEP_ON, way.stream));
    self->is_busy[way.buffer] = true;
    return RECOUP_OK;
}

/* In a copy out of the device, the link is one piece ahead of the CPU. */
static recoup_status copy_pieces(rc_staging *self, const rc_staged_copy *copy) {
    size_t count = rc_piece_count(copy->lead_bytes, copy->bytes, self->buffer_bytes);
    for (size_t i = 0; i <= count; i++) {
        if (i < count && copy->direction == RC_IN)
            RC_TRY(move_on_host(self, copy, route_of(self, copy, i)));
        if (i < count) RC_TRY(cross_link(self, copy, route_of(self, copy, i)));
        if (i > 0 && copy->direction == RC_OUT)
            RC_TRY(move_on_host(self, copy, route_of(self, copy, i - 1)));
    }
    if (copy->move) self->first_buffer = (self->first_buffer + count) % RC_BUFFERS;
    return RECOUP_OK;
}

/* A blocking stream would take turns with the default stream, where PyTorch computes. */
static recoup_status need_stream(const rc_cuda *cuda, rc_stream *stream) {
    return *stream ? RECOUP_OK : RC_CUDA(cuda, cuStreamCreate, stream, RC_CU_STREAM_NON_BLOCKING);
}

recoup_status rc_staging_copy(rc_staging *self, const rc_staged_copy *copy) {
    RC_TRY(rc_staging_pin(self));
    if (copy->move || copy->lead_bytes + copy->bytes <= self->buffer_bytes)
        return copy_pieces(self, copy);
    RC_TRY(need_stream(self->cuda, &self->second_stream));
    RC_TRY(rc_cuda_follow(self->cuda, self->second_stream, self->stream, self->events));
    recoup_status status = copy_pieces(self, copy);
    if (status == RECOUP_OK)
        status = rc_cuda_follow(self->cuda, self->stream, self->second_stream, self->events);
    if (status != RECOUP_OK) rc_cuda_drain(self->cuda, self->second_stream);
    return status;
}

/* The pieces share a stream, so it is enough to wait for the buffer that was used last. */
recoup_status rc_staging_await(rc_staging *self) {
    RC_TRY(await_buffer(self, (self->first_buffer + 1) % RC_BUFFERS));
    self->is_busy[self->first_buffer] = false;
    return RECOUP_OK;
}

recoup_status rc_staging_pin(rc_staging *self) {
    if (self->buffers) return RECOUP_OK;
    return rc_pin(self->cuda, RC_PIN_BUFFERS, RC_BUFFERS * self->buffer_bytes, &self->buffers);
}

recoup_status rc_staging_open(rc_staging *self, const rc_cuda *cuda, size_t buffer_bytes) {
    self->cuda = cuda;
    self->buffer_bytes = buffer_bytes;
    return RC_IN_CONTEXT(cuda, need_stream(cuda, &self->stream));
}

void rc_staging_drain(const rc_staging *self) {
    if (self->stream) rc_cuda_drain(self->cuda, self->stream);
    if (self->second_stream) rc_cuda_drain(self->cuda, self->second_stream);
}

void rc_staging_close(rc_staging *self) {
    const rc_cuda *cuda = self->cuda;
    rc_staging_drain(self); /* Destroying a stream does not wait for its copies. */
    if (self->stream && rc_cuda_try_enter(cuda)) {
        (void)cuda->cuStreamDestroy(self->stream);
        if (self->second_stream) (void)cuda->cuStreamDestroy(self->second_stream);
        for (int i = 0; i < RC_BUFFERS; i++) rc_cuda_free_event(cuda, self->events[i]);
        rc_unpin(cuda, RC_PIN_BUFFERS, self->buffers);
        rc_cuda_leave(cuda);
    }
    while (self->oldest) {
        rc_queued_move *next = self->oldest->next;
        rc_free(self->oldest);
        self->oldest = next;
    }
}
