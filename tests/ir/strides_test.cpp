#include "ir/strides.h"

#include <numeric>
#include <random>

#include "tests/support.h"

namespace meshwright {
namespace {

// Of every element, in row-major order.
Ints places_of(const Shape& shape, const Ints& strides) {
  Ints places;
  for (int64_t element = 0; element < product(shape); ++element) {
    int64_t rest = element;
    int64_t& place = places.emplace_back();
    for (size_t dim = shape.size(); dim-- > 0; rest /= shape[dim]) place += rest % shape[dim] * strides[dim];
  }
  return places;
}

Shape draw_shape(int64_t elements, std::mt19937& random) {
  Shape shape;
  while (elements > 1 || random() % 4 == 0) {
    const auto size = static_cast<int64_t>(1 + random() % 6);
    if (elements % size == 0) elements /= shape.emplace_back(size);
  }
  return shape;
}

TEST(Strides, AReshapeIsAViewExactlyWhenSomeStridesReachTheSameElements) {
  std::mt19937 random(1);
  int views = 0;
  for (int round = 0; round < 3000; ++round) {
    const Shape from = draw_shape(48, random);
    const Shape to = draw_shape(48, random);
    Ints order(from.size());
    std::iota(order.rbegin(), order.rend(), 0);
    std::swap(order[random() % order.size()], order[random() % order.size()]);
    Ints strides = dense_strides(from, order);
    strides[random() % strides.size()] *= static_cast<int64_t>(random() % 3);
    const Ints places = places_of(from, strides);

    Ints only = dense_strides(to);  // The only strides that could: the step to the next element along each dimension.
    for (int64_t& stride : only) stride = stride < 48 ? places[stride] : 0;
    const std::optional<Ints> found = reshaped_strides(from, strides, to);
    ASSERT_EQ(found.has_value(), places_of(to, only) == places)
        << join(from) << " by " << join(strides) << " as " << join(to);
    if (!found) continue;
    ASSERT_EQ(places_of(to, *found), places);
    ++views;
  }
  EXPECT_GT(views, 100);
}

}  // namespace
}  // namespace meshwright
