// Recycles workspaces and large results, because fresh memory costs a page fault every 4 KB.
#ifndef JAXTRANS_CALLER_POOL_H
#define JAXTRANS_CALLER_POOL_H

#ifdef __linux__
#include <sys/mman.h>
#include <unistd.h>
#endif

#include <algorithm>
#include <cstdint>
#include <new>
#include <vector>

namespace jt {

// A 64-byte aligned block that returns to the pool when it dies. The GIL guards the pool.
class Buffer {
 public:
  explicit Buffer(std::size_t bytes) : block_(bytes ? pool().take(bytes) : Block{}) {}
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer() {
    if (block_.data) pool().give(block_);
  }

  void* data() const { return block_.data; }

 private:
  struct Block {
    void* data = nullptr;
    std::size_t bytes = 0;
  };

  class Pool {
   public:
    Pool() { idle_.reserve(max_blocks + 1); }

    Block take(std::size_t bytes) {
      // The newest block is the likeliest to be in the CPU's cache.
      for (auto block = idle_.end(); block != idle_.begin();) {
        --block;
        if (block->bytes >= bytes && block->bytes - bytes <= bytes / 4) return remove(block);
      }
      return allocate(bytes);
    }

    void give(Block block) noexcept {
      if (block.bytes > max_bytes_) return release(block);
      idle_.push_back(block);
      idle_bytes_ += block.bytes;
      while (idle_bytes_ > max_bytes_ || idle_.size() > max_blocks) release(remove(idle_.begin()));
    }

   private:
    static constexpr std::align_val_t alignment{64};
    static constexpr std::size_t max_blocks = 512;
    static constexpr std::size_t huge_page_bytes = std::size_t{1} << 21;

    Block remove(std::vector<Block>::iterator position) {
      const Block block = *position;
      idle_.erase(position);
      idle_bytes_ -= block.bytes;
      return block;
    }

    static void release(Block block) { ::operator delete(block.data, alignment); }

    static Block allocate(std::size_t bytes) {
      void* const data = ::operator new(bytes, alignment);
#ifdef MADV_HUGEPAGE
      if (bytes >= huge_page_bytes) {
        const std::size_t page = sysconf(_SC_PAGESIZE), skip = page - reinterpret_cast<std::uintptr_t>(data) % page;
        madvise(static_cast<char*>(data) + skip, bytes - skip, MADV_HUGEPAGE);
      }
#endif
      return {data, bytes};
    }

#ifdef __linux__
    const std::size_t max_bytes_ = std::min<std::size_t>(1 << 30, sysconf(_SC_PHYS_PAGES) / 16 * sysconf(_SC_PAGESIZE));
#else
    const std::size_t max_bytes_ = 1 << 28;
#endif
    std::vector<Block> idle_;
    std::size_t idle_bytes_ = 0;
  };

  // Never destroyed, since arrays may outlive static objects.
  static Pool& pool() {
    static Pool* const instance = new Pool;
    return *instance;
  }

  Block block_;
};

}  // namespace jt

#endif
