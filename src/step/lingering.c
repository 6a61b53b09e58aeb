#include "step/lingering.h"

#include "budget/limit.h"
#include "tape/replay.h"

void rc_lingering_add(recoup_tape *call) {
    call->older = call->ledger->lingering;
    if (call->older) call->older->newer = call;
    call->ledger->lingering = call;
}

void rc_lingering_remove(recoup_tape *call) {
    if (call->older) call->older->newer = call->newer;
    if (call->newer) call->newer->older = call->older;
    if (call->ledger->lingering == call) call->ledger->lingering = call->older;
    call->older = call->newer = NULL;
}

/* Returns the bytes that it has freed. Offloading comes first, as the weights that a replay would
 * use may have changed. */
static int64_t shed_all(rc_tape *tape) {
    int64_t held_bytes = tape->held_bytes;
    bool has_shed = false;
    while (rc_tape_offload_one(tape) || rc_tape_drop_cheapest(tape)) has_shed = true;
    if (has_shed) (void)rc_tape_rewalk(tape); /* if this fails, the first restore tries again */
    return held_bytes - tape->held_bytes;
}

bool rc_lingering_shed(recoup_ledger *ledger) {
    int64_t held_bytes = 0;
    recoup_tape *oldest = NULL;
    for (recoup_tape *call = ledger->lingering; call; call = call->older) {
        held_bytes += call->tape.held_bytes + call->hosts_bytes;
        oldest = call;
    }
    int64_t freed_bytes = 0;
    /* The oldest calls shed first, since backward needs them last. */
    for (recoup_tape *call = oldest; call && freed_bytes <= held_bytes / RC_SHARES_TO_SHED;
         call = call->newer)
        freed_bytes += rc_call_shed_hosts(call) + shed_all(&call->tape);
    return freed_bytes > 0;
}
