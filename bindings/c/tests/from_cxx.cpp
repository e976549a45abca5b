// The header gives C linkage in C++, and a lambda serves as the allgather.
#include <ringway.h>

#include <cstring>
#include <string>

int main() {
    auto alone = [](const void *own, void *all, size_t bytes, void *) {
        std::memcpy(all, own, bytes);
        return 0;
    };
    ringway_comm *world = nullptr;
    std::string text(5, ' ');
    return ringway_start_with(nullptr, 0, 1, alone, nullptr, &world) != RINGWAY_OK ||
           ringway_sendrecv(world, 0, 1, "hello", 5, RINGWAY_ANY_SOURCE, RINGWAY_ANY_TAG, &text[0],
                            text.size(), nullptr) != RINGWAY_OK ||
           ringway_close(world) != RINGWAY_OK || text != "hello";
}
