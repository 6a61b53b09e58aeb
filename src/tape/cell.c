#include "tape/cell.h"

#include <string.h>

void rc_cell_count(rc_tape *tape, recoup_id value) {
    rc_cell *cell = &tape->cells.at[value];
    const recoup_value *info = &tape->graph.values[value];
    int64_t bytes = cell->place.buffer && cell->is_ours_alone ? rc_own_bytes(info) : 0;
    /* A spare copy made in every step counts as the model's memory, so that plans leave room. */
    if (cell->spare && !cell->is_always_watched) bytes += info->bytes;
    if (cell->lacks_anchor && !cell->place.buffer) bytes -= info->bytes;
    if (tape->meter) tape->meter->held_bytes += bytes - cell->counted_bytes;
    tape->held_bytes += bytes - cell->counted_bytes;
    cell->counted_bytes = bytes;
    int64_t moving_bytes = cell->place.motion == RC_STILL ? 0 : info->bytes;
    if (tape->meter) tape->meter->moving_bytes += moving_bytes - cell->moving_bytes;
    cell->moving_bytes = moving_bytes;
}

/* NULL without a tier: only transfers need the stream, and asking the host takes time. */
static void *current_stream(const rc_tape *tape) {
    return tape->tiers->at[0] ? rc_device_stream(tape->device) : NULL;
}

static recoup_status settle(rc_tape *tape, recoup_id value) {
    recoup_status status = rc_place_settle(&tape->cells.at[value].place, tape->device, tape->tiers);
    rc_cell_count(tape, value);
    return status;
}

static void drop_buffer(rc_tape *tape, recoup_id value) {
    rc_place_drop_buffer(&tape->cells.at[value].place, tape->device);
    rc_cell_count(tape, value);
}

void rc_cell_look_for_write(rc_tape *tape, recoup_id value) {
    const recoup_host *host = &tape->device->host;
    rc_cell *cell = &tape->cells.at[value];
    if (tape->phase == RC_RECORDING || !host->is_changed || !host->is_changed(cell->place.buffer))
        return;
    cell->is_lost = true;
    tape->writes->written |= rc_value_bit(value);
}

void rc_cell_settle_out(rc_tape *tape, recoup_id value) {
    if (tape->cells.at[value].place.motion != RC_GOING_OUT) return;
    rc_outgoing *queue = tape->outgoing.at;
    size_t index = 0;
    while (queue[index].value != value) index++;
    memmove(queue + index, queue + index + 1, (--tape->outgoing.count - index) * sizeof *queue);
    if (settle(tape, value) != RECOUP_OK) return;
    rc_cell_look_for_write(tape, value);
    drop_buffer(tape, value);
}

void rc_tape_settle_due(rc_tape *tape, rc_moment now) {
    for (size_t index = 0; index < tape->outgoing.count;) {
        if (tape->outgoing.at[index].settle_at <= now)
            rc_cell_settle_out(tape, tape->outgoing.at[index].value);
        else
            index++;
    }
}

void rc_cell_release(rc_tape *tape, recoup_id value) {
    rc_cell *cell = &tape->cells.at[value];
    rc_cell_settle_out(tape, value);
    if (cell->place.motion == RC_COMING_IN) (void)settle(tape, value); /* nobody will read it */
    if (cell->spare) tape->device->host.release(cell->spare);
    cell->spare = NULL;
    cell->is_offloaded_later = false;
    drop_buffer(tape, value);
}

void rc_cell_empty(rc_tape *tape, recoup_id value) {
    rc_cell_release(tape, value);
    rc_place_drop_parcel(&tape->cells.at[value].place);
}

recoup_status rc_cell_hold(rc_tape *tape, recoup_id value, void *tensor) {
    rc_cell *cell = &tape->cells.at[value];
    cell->place.buffer = tape->device->host.hold(tape->host_call, tensor);
    if (!cell->place.buffer) return rc_fail(RECOUP_HOST, "the host could not hold a value");
    cell->place.stream = current_stream(tape);
    cell->is_ours_alone = false; /* it may have held a replayed copy before */
    return RECOUP_OK;
}

void rc_cell_adopt(rc_tape *tape, recoup_id value, void *buffer) {
    rc_cell *cell = &tape->cells.at[value];
    rc_place_drop_buffer(&cell->place, tape->device);
    cell->place.buffer = buffer;
    cell->place.stream = current_stream(tape);
    cell->is_ours_alone = true;
    rc_cell_count(tape, value);
}

recoup_status rc_cell_copy(rc_tape *tape, recoup_id value) {
    void *copy = tape->device->host.copy(tape->host_call, tape->cells.at[value].place.buffer);
    if (!copy) return rc_fail(RECOUP_HOST, "the host could not copy a value");
    rc_cell_adopt(tape, value, copy);
    return RECOUP_OK;
}

void rc_cell_offload(rc_tape *tape, recoup_id value) {
    rc_cell *cell = &tape->cells.at[value];
    const recoup_value *info = &tape->graph.values[value];
    cell->is_offloaded_later = false;
    if (!cell->place.buffer || cell->place.parcel || !rc_is_worth_moving(info) ||
        !RC_RESERVE(tape->outgoing, tape->outgoing.count + 1))
        return;
    rc_route route = {0};
    if (tape->guide.routes && rc_tape_is_guided(tape, value)) route = tape->guide.routes[value];
    if (!rc_place_put(&cell->place, tape->device, tape->tiers, info->bytes, route.tier)) return;
    tape->outgoing.at[tape->outgoing.count++] = (rc_outgoing){value, route.settle_at};
    rc_cell_count(tape, value);
    if (!route.tier) rc_cell_settle_out(tape, value);
}

static recoup_status fetch(rc_tape *tape, recoup_id value) {
    rc_cell *cell = &tape->cells.at[value];
    rc_cell_settle_out(tape, value);
    if (cell->place.buffer) return RECOUP_OK;
    size_t bytes = tape->graph.values[value].bytes;
    RC_TRY(rc_place_fetch(&cell->place, tape->device, tape->host_call, bytes));
    cell->is_ours_alone = true;
    rc_cell_count(tape, value);
    return RECOUP_OK;
}

void rc_cell_prefetch(rc_tape *tape, recoup_id value) {
    const rc_place *place = &tape->cells.at[value].place;
    /* Backward uses a value on its forward's stream, so do not allocate it on another stream. */
    if (place->parcel && place->stream == current_stream(tape)) (void)fetch(tape, value);
}

recoup_status rc_cell_load(rc_tape *tape, recoup_id value) {
    rc_place *place = &tape->cells.at[value].place;
    recoup_status status = RECOUP_IO;
    if (place->motion == RC_COMING_IN && place->stream != current_stream(tape))
        rc_cell_release(tape, value);
    /* A transient I/O error should not fail the step, so a read is tried twice. */
    for (int attempt = 0; attempt < 2 && status == RECOUP_IO; attempt++) {
        status = fetch(tape, value);
        if (status == RECOUP_OK && place->motion == RC_COMING_IN) status = settle(tape, value);
        if (status != RECOUP_OK) drop_buffer(tape, value);
    }
    if (status == RECOUP_IO || status == RECOUP_DEVICE)
        rc_place_note_failure(place, tape->device, tape->tiers);
    return status;
}

void rc_tape_poll(rc_tape *tape) {
    const recoup_host *host = &tape->device->host;
    bool is_recording = tape->phase == RC_RECORDING;
    size_t remaining = 0;
    for (size_t i = 0; i < tape->living.count; i++) {
        recoup_id value = tape->living.at[i];
        rc_cell *cell = &tape->cells.at[value];
        if (!is_recording && (cell->is_ours_alone || !cell->place.buffer)) continue;
        if (!cell->is_ours_alone && host->is_in_use(tape->host_call, value, cell->place.buffer)) {
            tape->living.at[remaining++] = value;
            continue;
        }
        if (is_recording) tape->graph.values[value].dies_at = tape->graph.op_count;
        cell->is_ours_alone = true;
        rc_cell_count(tape, value);
    }
    tape->living.count = remaining;
}
