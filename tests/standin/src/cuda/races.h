// Which streams have used each byte, so that two uses that no event orders can be reported.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

// For each stream, how many of its pieces of work are known to come earlier.
struct Clock : std::vector<uint64_t> {
    uint64_t of(size_t stream) const { return stream < size() ? (*this)[stream] : 0; }
    void merge(const Clock &other) {
        if (size() < other.size()) resize(other.size());
        for (size_t i = 0; i < other.size(); i++) (*this)[i] = std::max((*this)[i], other[i]);
    }
};

class Races {
  public:
    explicit Races(std::function<void(const std::string &)> complain)
        : complain(std::move(complain)) {}

    // A use by the latest work of `stream`, which comes after all that `seen` counts. Returns the
    // highest `queued_at` of the earlier uses that it has to follow.
    double touch(int stream, const Clock &seen, const void *address, size_t bytes, bool writes,
                 const char *who, double queued_at) {
        Access access = {stream, seen.of(stream), who, queued_at};
        double latest = 0;
        auto judge = [&](const Access &earlier, const char *verb) {
            if (earlier.stream == stream) return;
            latest = std::max(latest, earlier.queued_at);
            check(seen, earlier,
                  std::string(writes ? "a write by " : "a read by ") + who + " on stream " +
                      std::to_string(stream),
                  verb);
        };
        auto [first, last] = cut(address, bytes);
        uintptr_t next = uintptr_t(address), end = next + bytes;
        for (Place at = first; at != last; next = at->second.end, ++at) {
            auto &reads = at->second.reads;
            judge(at->second.write, "writes");
            if (writes) {
                for (Access &read : reads) judge(read, "reads");
                continue;
            }
            std::erase_if(reads, [&](Access &read) { return read.stream == stream; });
            reads.push_back(access);
            if (next < at->first) histories[next] = {at->first, {}, {access}};
        }
        if (writes) {
            histories.erase(first, last);
            histories[uintptr_t(address)] = {end, access, {}};
        } else if (next < end) {
            histories[next] = {end, {}, {access}};
        }
        return latest;
    }

    // The host releases memory, after all that `seen` counts.
    void forget(const Clock &seen, const void *address, size_t bytes) {
        auto [first, last] = cut(address, bytes);
        for (auto at = first; at != last; ++at) {
            check(seen, at->second.write, "releasing memory", "writes");
            for (Access &read : at->second.reads) check(seen, read, "releasing memory", "reads");
        }
        histories.erase(first, last);
    }

  private:
    struct Access {
        int stream = -1;
        uint64_t tick = 0;
        const char *who = "";
        double queued_at = 0;
    };

    struct History {
        uintptr_t end;
        Access write;
        std::vector<Access> reads;
    };

    std::map<uintptr_t, History> histories;
    std::function<void(const std::string &)> complain;

    using Place = std::map<uintptr_t, History>::iterator;

    Place split(uintptr_t address) {
        Place at = histories.lower_bound(address);
        if (at == histories.begin() || std::prev(at)->second.end <= address) return at;
        History rest = std::prev(at)->second;
        std::prev(at)->second.end = address;
        return histories.emplace_hint(at, address, rest);
    }

    std::pair<Place, Place> cut(const void *address, size_t bytes) {
        Place last = split(uintptr_t(address) + bytes);
        return {split(uintptr_t(address)), last};
    }

    void check(const Clock &seen, const Access &earlier, const std::string &who, const char *verb) {
        if (earlier.stream >= 0 && seen.of(earlier.stream) < earlier.tick)
            complain("race: " + who + " does not wait for " + earlier.who + " on stream " +
                     std::to_string(earlier.stream) + ", which " + verb + " the same bytes");
    }
};
