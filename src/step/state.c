#include "step/state.h"

#include <assert.h>

void recoup_ledger_free(recoup_ledger *ledger) {
    if (!ledger || --ledger->references) return;
    rc_clock_free(ledger->laps.clock);
    RC_CLEAR(ledger->laps.pauses);
    rc_timing_clear(&ledger->timed_calls);
    rc_programs_prune(&ledger->programs);
    rc_device_clear(&ledger->device);
    RC_CLEAR(ledger->clients);
    RC_CLEAR(ledger->step.calls);
    RC_CLEAR(ledger->traces);
    RC_CLEAR(ledger->programs.all);
    rc_free(ledger);
}

void rc_client_release(recoup_client *client) {
    if (--client->references) return;
    recoup_ledger *ledger = client->ledger;
    rc_tiers_clear(&client->tiers);
    for (size_t i = 0; i < client->blocks.count; i++) rc_free(client->blocks.at[i]);
    RC_CLEAR(client->blocks);
    RC_CLEAR(client->block_bytes);
    rc_free(client);
    recoup_ledger_free(ledger);
}

void rc_call_count_hosts(recoup_tape *call, int64_t bytes) {
    if (rc_is_in_step(call)) call->tape.meter->held_bytes += bytes - call->hosts_bytes;
    call->hosts_bytes = bytes;
}

int64_t rc_call_shed_hosts(recoup_tape *call) {
    int64_t bytes = call->hosts_bytes;
    if (!bytes || !rc_tape_can_shed(&call->tape) || call == call->ledger->step.current) return 0;
    rc_call_count_hosts(call, 0);
    call->way = RECOUP_WAY_CHECKPOINT;
    call->ledger->device.host.drop_saves(call->tape.host_call);
    return bytes;
}

void rc_call_release(recoup_tape *call) {
    if (--call->references) return;
    recoup_client *client = call->client;
    rc_program_release(call->info.program);
    rc_guide_clear(&call->lean);
    rc_marks_clear(&call->marks);
    rc_tape_clear(&call->tape);
    rc_free(call);
    rc_client_release(client);
}

recoup_client *rc_client_find(const recoup_ledger *ledger, uint64_t id) {
    for (size_t i = 0; i < ledger->clients.count; i++)
        if (ledger->clients.at[i]->id == id) return ledger->clients.at[i];
    return NULL;
}

#ifndef NDEBUG
void rc_check(const recoup_ledger *ledger) {
    const rc_step_state *step = &ledger->step;
    int64_t held_bytes = 0;
    for (size_t i = 0; i < step->calls.count; i++) {
        const recoup_tape *call = step->calls.at[i];
        assert(call->number == i && call->tape.meter == &step->meter);
        assert(i >= step->first_sending || !call->tape.outgoing.count);
        rc_tape_check(&call->tape);
        held_bytes += call->tape.held_bytes + call->hosts_bytes;
    }
    if (ledger->revisited) rc_tape_check(&ledger->revisited->tape);
    assert(step->phase == RC_BETWEEN_STEPS ? !step->calls.count && !step->forecast.plan
                                           : held_bytes == step->meter.held_bytes);
    assert(step->is_guarded || step->forecast.plan || !step->calls.count);
    assert((step->phase == RC_IN_BACKWARD) == (step->current != NULL));
    assert(step->stretch.kind <= RC_LEAD_IN || rc_is_in_step(step->stretch.call));
}
#endif
