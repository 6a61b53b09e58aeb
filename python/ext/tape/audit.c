#include "ext/tape/audit.h"

#include "ext/tape/retry.h"

static const operand *written_operand(const dispatched *p) {
    for (size_t i = p->first; i < p->call->operands.count; i++)
        if (p->call->operands.at[i].is_written) return &p->call->operands.at[i];
    return NULL;
}

int audit_before(dispatched *p) {
    Call *call = p->call;
    if (!p->replayable || call->verdicts == Py_None) return 0;
    /* A write to an opaque value is never replayed, and a trial would copy all of that value. */
    const operand *written = written_operand(p);
    if (written && call->values.at[written->value].is_opaque) return 0;
    PyObject *key = PyLong_FromUnsignedLongLong(call->position);
    PyObject *verdict = key ? PyDict_GetItemWithError(call->verdicts, key) : NULL;
    if (verdict || PyErr_Occurred()) {
        Py_XDECREF(key);
        p->opaque = verdict ? PyLong_AsUnsignedLongLong(verdict) : 0;
        return verdict ? 0 : -1;
    }
    p->key = key;
    call->audits = true;
    if (p->info->traits & LEAVES_BLANK) return 0;
    if (ledger_enter(call->ledger) < 0) return -1;
    recoup_tape_step_aside(call->tape);
    ledger_leave(call->ledger, RECOUP_OK);
    PyObject *args =
        Py_BuildValue("IONOO", p->info->traits, p->runner, replay_arguments(p),
                      p->kwargs ? p->kwargs : Py_None, written ? written->tensor : Py_None);
    p->audited =
        args ? retry_method(call, PyObject_GetAttr((PyObject *)call, NAME(audit)), args) : NULL;
    return p->audited ? 0 : -1;
}

/* An autograd.Function may read anything, and another thread may draw from a shared generator. Only
 * comparing results can show that a replay ran in the same state as forward. */
static int find_must_match(const dispatched *p) {
    if (p->forward) return p->call->checks;
    if (!may_draw(p) || !p->call->checks_draws) return 0;
    return take_truth(METHOD0(p->runner, is_at_risk));
}

int audit_after(dispatched *p) {
    int must_match = find_must_match(p);
    if (must_match < 0) return -1;
    p->must_match = must_match;
    if (p->info->kind != RECOUP_OP_CONVOLUTION || p->call->is_host) return 0;
    /* Asked only now, since cuDNN may just have changed to another engine. */
    return take_truth(METHOD0(p->call, convolutions_vary));
}

/* Beside their result, attention kernels return seeds and padding that they never wrote. */
static bool is_padded(const dispatched *p, const operand *output) {
    return p->info->kind == RECOUP_OP_ATTENTION && !output->is_written && output->position > 0;
}

PyObject *audit_outputs(dispatched *p) {
    Call *call = p->call;
    if (!p->replayable || !(call->verifies || call->audits || p->must_match)) Py_RETURN_NONE;
    PyObject *sums = PyList_New((Py_ssize_t)call->outputs.count);
    for (size_t i = 0; sums && i < call->outputs.count; i++) {
        const operand *o = call->outputs.at[i].tensor;
        bool is_unsure = is_padded(p, o) || (is_only_saved(p, o) && !p->audited);
        PyObject *sum =
            is_unsure ? Py_NewRef(Py_None) : checksum_of_range(call, o->tensor, WHOLE_STORAGE);
        if (!sum || PyList_SetItem(sums, (Py_ssize_t)i, sum) < 0) {
            Py_CLEAR(sums);
            break;
        }
        if (!p->audited || is_unsure) continue;
        /* The trial gives the written tensor's checksum first, then each result's. */
        Py_ssize_t place = o->is_written ? 0 : o->position + 1;
        int same =
            place < PyList_Size(p->audited)
                ? checksums_match(call, PyList_GetItem(p->audited, place), Py_NewRef(sum), NULL)
                : 0;
        if (same < 0) Py_CLEAR(sums);
        if (same == 0)
            p->opaque |=
                p->info->kind == RECOUP_OP_ATTENTION ? ~0ULL : 1ULL << RC_MIN(i, (size_t)63);
    }
    if (!sums || !p->key) return sums;
    PyObject *verdict = PyLong_FromUnsignedLongLong(p->opaque);
    if (!verdict || PyDict_SetItem(call->verdicts, p->key, verdict) < 0) Py_CLEAR(sums);
    Py_XDECREF(verdict);
    return sums;
}

/* With `checks_saves`, `empty` gives zeros, so only a kernel's unwritten padding can make later
 * values incomplete. */
bool audit_is_incomplete(const dispatched *p, const operand *output, bool is_blank) {
    const Call *call = p->call;
    if (output->is_written && call->values.at[output->value].is_incomplete) return true;
    for (size_t i = 0; call->checks_saves && i < call->inputs.count; i++)
        if (call->values.at[call->inputs.at[i].value].is_incomplete) return true;
    return (is_blank && !call->checks_saves) || (p->info->traits & LEAVES_PADDING) ||
           is_padded(p, output) || is_only_saved(p, output);
}
