#include <cstring>
#include <fstream>
#include <numeric>
#include <random>

#include "comm/files/data_roots.h"
#include "comm/files/parts.h"
#include "comm/files/shelf_files.h"
#include "comm/files/user_file.h"
#include "tests/support.h"

namespace meshwright {

namespace {

namespace fs = std::filesystem;

Bytes numbered_piece(const Shape& shape, const Region& region) {
  std::vector<int32_t> whole(product(shape));
  std::iota(whole.begin(), whole.end(), 0);
  const Slice slice(whole_region(shape), region, DType::kInt32);
  Bytes piece(slice.bytes());
  slice.pack(std::as_bytes(std::span(whole)).data(), piece.data());
  return piece;
}

TEST(Parts, AnyPieceIsPutTogetherFromThePartsOfAnyOtherLayoutAChunkAtATime) {
  std::mt19937 chance(1);
  for (const Shape& shape : {Shape{6, 10, 4}, {2, 1200, 1000}, {2, 2, 1'200'000}}) {
    auto draw = [&] {
      const int dim = static_cast<int>(chance() % 3);
      const int64_t outer = 1 + static_cast<int64_t>(chance() % 2);
      return Placement{{{1 + static_cast<int>(chance() % 3)}}, {Sbp::split(dim, outer, shape[dim] / outer)}};
    };
    for (int round = 0; round < (product(shape) < 1000 ? 200 : 3); ++round) {
      const Placement stored = draw();
      const Placement wanted = draw();
      std::vector<FilePart> parts;
      for (const int rank : originals_in(stored)) {
        const Region region = unflatten(flatten(piece_of(shape, stored.layout, stored.mesh, rank)), shape);
        parts.push_back({region, [bytes = numbered_piece(shape, region)](int64_t offset, std::span<std::byte> into) {
                           ASSERT_LE(offset + into.size(), bytes.size());
                           std::memcpy(into.data(), &bytes[offset], into.size());
                         }});
      }
      const Region piece = piece_of(shape, wanted.layout, wanted.mesh, wanted.mesh.ranks() - 1);
      Bytes joined;
      for (const Region& chunk : chunks_of(piece, DType::kInt32)) {
        const size_t bytes = product(shape_of(chunk)) * sizeof(int32_t);
        ASSERT_LE(bytes, 8 << 20);
        joined.resize(joined.size() + bytes);
        assemble(chunk, DType::kInt32, parts, std::span(joined).last(bytes));
      }
      ASSERT_TRUE(joined == numbered_piece(shape, piece)) << stored.layout << " to " << wanted.layout;
    }
  }
}

TEST(Parts, RunsOutsideTheShapeAndMissingPartsAreRefused) {
  for (const std::vector<int64_t>& numbers : {std::vector<int64_t>{1, 3, 2}, {2, 2, 1, 0, 1}, {1, -1, 2}, {1, 0}})
    EXPECT_THAT([&] { unflatten(numbers, {4}); }, fails_with("lies outside its value"));
  Bytes into(4);
  EXPECT_THAT([&] { assemble(whole_region({4}), DType::kUInt8, {}, into); }, fails_with("do not make up the whole"));
}

class Files : public testing::Test {
 protected:
  Files() {
    fs::create_directories(top_ / "data" / "inner");
    fs::create_directories(top_ / "data-other");
    std::ofstream(top_ / "data" / "inner" / "file") << "abc";
    std::ofstream(top_ / "data-other" / "file") << "abc";
  }
  ~Files() override { fs::remove_all(top_); }

  fs::path top_ = fs::canonical(testing::TempDir()) / concat("meshwright-files-", getpid());
};

TEST_F(Files, OnlyWhatEndsUnderADataRootIsOpened) {
  const fs::path root = top_ / "data";
  fs::create_directory_symlink(top_ / "data-other", root / "out");
  fs::create_directory_symlink(root / "inner", top_ / "in");
  const DataRoots roots({root.string()});
  EXPECT_TRUE(roots.open_file(top_ / "in" / "file").valid());
  EXPECT_TRUE(roots.open_folder(root).valid());
  for (const fs::path& folder : {root / "out", root / ".." / "data-other", top_ / "data-other"}) {
    EXPECT_THAT([&] { roots.open_file(folder / "file"); }, fails_with("is not under a --data-root"));
    EXPECT_THAT([&] { roots.open_folder(folder); }, fails_with("is not under a --data-root"));
  }
  EXPECT_THAT([&] { roots.open_file(root / "inner"); }, fails_with("is not a file"));
  EXPECT_THAT([&] { DataRoots({}).open_folder(root); }, fails_with("has no --data-root"));
  for (const char* name : {"../x", "/x", "..", "a/b", ""})
    EXPECT_THAT([&] { shelf_path(root, name); }, fails_with("name is malformed"));
}

TEST_F(Files, ACopyIsAnotherFileAndARemovedOneIsUnchanged) {
  const fs::path path = top_ / "data" / "inner" / "file";
  const UserFile file(path);
  const DataRoots roots({top_.string()});
  fs::last_write_time(top_ / "data-other" / "file", fs::last_write_time(path));
  EXPECT_NO_THROW(UserFile(roots.open_file(path), file.identity()));
  EXPECT_THAT([&] { UserFile(roots.open_file(top_ / "data-other" / "file"), file.identity()); },
              fails_with("is another file here"));
  std::ofstream writer(path, std::ios::app);
  fs::remove(path);
  EXPECT_FALSE(file.has_changed());
  EXPECT_EQ(sha256_of(file.descriptor(), [](int64_t, int64_t) {}),
            "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad");
  writer << "d" << std::flush;
  EXPECT_TRUE(file.has_changed());
}

}  // namespace

}  // namespace meshwright
