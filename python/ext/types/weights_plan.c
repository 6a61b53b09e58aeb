/* Tells a client where its weights are, and asks the client where they should be. */
#include "ext/base/lock.h"
#include "ext/types/budget.h"
#include "ext/types/store.h"

static int read_blocks(PyObject *blocks, int64_t *block_bytes, bool *streamed) {
    for (Py_ssize_t i = 0; i < PyTuple_Size(blocks); i++) {
        long long bytes = 0;
        int is_streamed = 0;
        if (!PyArg_ParseTuple(PyTuple_GetItem(blocks, i), "Lp", &bytes, &is_streamed)) return -1;
        block_bytes[i] = bytes;
        streamed[i] = is_streamed;
    }
    return 0;
}

/* set_weights(client, ((bytes, streamed), ...), slots, pinned, (bytes per second, latency,
 * compute seconds per byte)) */
static PyObject *set_weights(PyObject *module, PyObject *args) {
    (void)module;
    Client *client = NULL;
    PyObject *blocks = NULL;
    int are_pinned = 0;
    recoup_weights weights = {0};
    recoup_link *link = &weights.link;
    if (!PyArg_ParseTuple(args, "O!O!ip(ddd)", binding.Client, &client, &PyTuple_Type, &blocks,
                          &weights.slots, &are_pinned, &link->in_bytes_per_second,
                          &link->latency_seconds, &link->compute_seconds_per_byte))
        return NULL;
    link->out_bytes_per_second = link->in_bytes_per_second;
    weights.are_pinned = are_pinned;
    weights.block_count = (size_t)PyTuple_Size(blocks);
    int64_t *block_bytes = NULL;
    bool *streamed = NULL;
    if (!RC_NEW(block_bytes, weights.block_count) || !RC_NEW(streamed, weights.block_count))
        PyErr_NoMemory();
    weights.block_bytes = block_bytes;
    weights.streamed = streamed;
    bool is_set =
        streamed && read_blocks(blocks, block_bytes, streamed) == 0 && client_enter(client) == 0 &&
        ledger_leave(client->ledger, recoup_client_set_weights(client->client, &weights)) == 0;
    rc_free(block_bytes);
    rc_free(streamed);
    return is_set ? Py_NewRef(Py_None) : NULL;
}

/* Returns None while no step is remembered. "streamed" has a byte for each block. */
static PyObject *plan_weights(PyObject *Py_UNUSED(module), PyObject *args, PyObject *kwargs) {
    static char *names[] = {"", "", "", "held_bytes", "growth", "only_if_needed", NULL};
    Client *client = NULL;
    recoup_weights_request request = {0};
    long long held_bytes = 0;
    int only_if_needed = 0;
    if (!PyArg_ParseTupleAndKeywords(args, kwargs, "O!O&O&Ldp", names, binding.Client, &client,
                                     parse_budget, &request.budget, parse_start, &request.start,
                                     &held_bytes, &request.growth, &only_if_needed))
        return NULL;
    request.held_bytes = held_bytes;
    request.only_if_needed = only_if_needed;
    bool *streamed = NULL;
    if (!RC_NEW(streamed, (size_t)client->block_count)) return PyErr_NoMemory();
    recoup_weights_plan plan = {0};
    PyObject *result = NULL;
    if (client_enter(client) == 0 &&
        ledger_leave(client->ledger,
                     recoup_client_plan_weights(client->client, &request, streamed, &plan)) == 0)
        result =
            !plan.is_made
                ? Py_NewRef(Py_None)
                : Py_BuildValue("{sNsy#sisL}", "fits", PyBool_FromLong(plan.fits), "streamed",
                                (const char *)streamed, (Py_ssize_t)client->block_count, "slots",
                                (int)plan.slots, "spare_bytes", (long long)plan.spare_bytes);
    rc_free(streamed);
    return result;
}

/* weights_pace(client) returns (bytes per second, tier bytes) */
static PyObject *weights_pace(PyObject *module, PyObject *args) {
    (void)module;
    Client *client = NULL;
    recoup_weights_pace pace;
    if (!PyArg_ParseTuple(args, "O!", binding.Client, &client) || client_enter(client) < 0 ||
        ledger_leave(client->ledger, recoup_client_weights_pace(client->client, &pace)) < 0)
        return NULL;
    return Py_BuildValue("dL", pace.bytes_per_second, (long long)pace.tier_bytes);
}

/* streamed_floor(client, start) */
static PyObject *streamed_floor(PyObject *module, PyObject *args) {
    (void)module;
    Client *client = NULL;
    recoup_start start = {0};
    int64_t bytes = 0;
    if (!PyArg_ParseTuple(args, "O!O&", binding.Client, &client, parse_start, &start) ||
        client_enter(client) < 0 ||
        ledger_leave(client->ledger, recoup_client_streamed_floor(client->client, &start, &bytes)) <
            0)
        return NULL;
    return PyLong_FromLongLong(bytes);
}

int add_weight_plan_functions(PyObject *module) {
    static PyMethodDef functions[] = {
        {"set_weights", set_weights, METH_VARARGS, "Tells a client which weights are streamed."},
        {"plan_weights", (PyCFunction)(void (*)(void))plan_weights, METH_VARARGS | METH_KEYWORDS,
         "Asks a client which weights to stream."},
        {"weights_pace", weights_pace, METH_VARARGS, "How fast a forward uses weights."},
        {"streamed_floor", streamed_floor, METH_VARARGS, "The floor with all weights streamed."},
        {0}};
    return PyModule_AddFunctions(module, functions);
}
