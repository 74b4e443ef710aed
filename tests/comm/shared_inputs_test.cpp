#include "comm/control/shared_inputs.h"

#include <sys/mman.h>
#include <unistd.h>

#include "base/descriptor.h"
#include "tests/support.h"

namespace meshwright {
namespace {

constexpr size_t kBatchBytes = 300'000;

TEST(SharedInputs, AWorkerSeesTheBytesAndABufferServesAgainOnlyOnceItIsFree) {
  int prepared = 0;
  SharedInputs view([&](std::span<std::byte>) { ++prepared; });
  std::optional<Blob> first = allocate_shared(kBatchBytes);
  const std::byte* start = first.value().bytes.data();
  first->bytes[70] = std::byte{9};
  EXPECT_EQ(view.find(find_shared(first->bytes).value(), 71)[70], std::byte{9});
  EXPECT_EQ(*view.find(find_shared(first->bytes.subspan(70)).value(), 1), std::byte{9});
  EXPECT_EQ(prepared, 1);

  EXPECT_NE(allocate_shared(kBatchBytes).value().bytes.data(), start);
  first.reset();
  EXPECT_EQ(allocate_shared(kBatchBytes + 1).value().bytes.data(), start);
}

TEST(SharedInputs, OtherMemoryIsNeitherLentNorRead) {
  EXPECT_FALSE(allocate_shared(100));
  EXPECT_FALSE(allocate_shared(size_t{3} << 30));
  EXPECT_FALSE(find_shared(Blob::allocate(kBatchBytes).bytes));

  SharedInputs view([](std::span<std::byte>) {});
  const Blob batch = allocate_shared(kBatchBytes).value();
  EXPECT_THAT([&] { view.find(find_shared(batch.bytes).value(), 2 * kBatchBytes); }, fails_with("lies outside"));
  const Descriptor other(memfd_create("other", MFD_CLOEXEC));
  EXPECT_THAT([&] { view.find({getpid(), other.get(), 0}, 0); }, fails_with("holds no script's inputs"));
}

}  // namespace
}  // namespace meshwright
