// What the follower and Python ask of the machine, beyond CUDA's own interface.
#include "calls.h"

size_t standin::value_limit() {
    static const double limit = setting("STANDIN_VALUE_LIMIT", -1);
    return limit < 0 ? SIZE_MAX : size_t(limit);
}
void *standin::contents(const void *address) { return machine().contents(address); }
bool standin::is_pinned(const void *address) {
    LOCKED;
    return range_of(m.pinned, address);
}
void standin::enter_operator() {
    if (!depth++) copied_seconds = 0;
    is_program_thread = true;
}
void standin::leave_operator() { depth--; }
int standin::operator_depth() { return depth; }
void standin::begin_work(CUstream_st *stream) {
    LOCKED;
    m.enqueue(resolve(stream), 0);
    settle(stream);
}
bool standin::is_capturing(CUstream_st *stream) { return resolve(stream).capture; }

void standin::touch(CUstream_st *stream, const void *address, size_t bytes, bool writes,
                    const char *who) {
    LOCKED;
    m.touch(resolve(stream), address, bytes, writes, who);
}

void standin::spend(CUstream_st *stream, double flops, bool is_half, Traffic bytes) {
    LOCKED;
    // Each direction of the link has its own lanes. What PyTorch has left to a copy is paid for.
    double seconds = std::max({flops / (is_half ? m.card.half_flops : m.card.fp32_flops),
                               bytes.within / m.card.memory_rate,
                               std::max(bytes.in, bytes.out) / m.card.link_rate});
    seconds = std::max(seconds - copied_seconds, LEAST_KERNEL_SECONDS);
    m.counters["kernel_seconds"] += seconds;
    m.counters["operators"]++;
    m.counters["flops"] += flops;
    m.enqueue(resolve(stream), seconds);
}

void standin::perform(CUstream_st *stream, std::function<void()> work) {
    if (CUgraph_st *graph = resolve(stream).capture) return graph->push_back(std::move(work));
    settle(stream);
    work();
}

extern "C" {

// Lines of "number name": the counters, or with `problems` the complaints.
const char *standin_report(int problems) {
    LOCKED;
    static thread_local std::string text;
    m.counters["seconds"] = m.now();
    m.counters["pinned_bytes"] = m.pinned_bytes;
    text.clear();
    for (auto &[name, number] : problems ? m.problems : m.counters)
        text += std::to_string(number) + " " + name + "\n";
    return text.c_str();
}

void standin_set_memory(size_t bytes) {
    LOCKED;
    m.total_bytes = std::max(bytes, *std::ranges::max_element(m.used_bytes));
}

void standin_ignore_waits(int is_on) { machine().ignores_waits = is_on; }

} // extern "C"
