// A torch allocator that keeps large CPU tensors side by side in one range of huge pages.
//
// malloc puts small objects in the gaps between tensors, where they stop freed neighbours from joining, so a
// step's memory grows by a tenth or more. Here the same step gets the same addresses every time.
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <sys/mman.h>

#include <map>
#include <mutex>

namespace {

constexpr size_t SMALLEST = 1 << 18, PAGE = 4096;

class Arena final : public c10::Allocator {
  char *const start, *const end;
  std::mutex mutex;
  std::map<char*, size_t> gaps, taken;

  // From the lowest gap that is large enough, so that the pages above stay untouched.
  char* take(size_t size) {
    std::lock_guard lock(mutex);
    for (auto [at, room] : gaps)
      if (room >= size) {
        gaps.erase(at);
        if (room > size) gaps[at + size] = room - size;
        taken[at] = size;
        return at;
      }
    return nullptr;
  }

  void give_back(char* at) {
    std::lock_guard lock(mutex);
    auto gap = gaps.insert(taken.extract(at)).position;
    auto join = [&](auto low, auto high) {
      if (low->first + low->second == high->first) low->second += high->second, gaps.erase(high);
    };
    if (std::next(gap) != gaps.end()) join(gap, std::next(gap));
    if (gap != gaps.begin()) join(std::prev(gap), gap);
  }

  static void release(void* data) {
    if (!data) return;
    c10::profiledCPUMemoryReporter().Delete(data);
    if (data >= only->start && data < only->end) only->give_back(static_cast<char*>(data));
    else c10::free_cpu(data);
  }

 public:
  static inline Arena* only;  // Never destroyed: tensors are freed until the process ends.

  Arena(char* start, size_t size) : start(start), end(start + size), gaps{{start, size}} {}

  c10::DataPtr allocate(size_t size) override {
    void* data = size >= SMALLEST && size <= size_t(end - start) ? take((size + PAGE - 1) / PAGE * PAGE) : nullptr;
    if (!data) data = c10::alloc_cpu(size);
    c10::profiledCPUMemoryReporter().New(data, size);
    return {data, data, release, c10::Device(c10::DeviceType::CPU)};
  }
  c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* to, const void* from, size_t size) const override { default_copy_data(to, from, size); }
};

}  // namespace

// Reserves addresses alone. Where the system refuses, torch keeps its own allocator.
extern "C" void install(size_t size) {
  if (Arena::only) return;
  void* start = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return;
  madvise(start, size, MADV_HUGEPAGE);
  c10::SetCPUAllocator(Arena::only = new Arena(static_cast<char*>(start), size));
}
