#include "comm/files/jpeg.h"

#include <turbojpeg.h>
#include <memory>

#include "base/error.h"

namespace meshwright {

namespace {

using Decoder = std::unique_ptr<void, decltype(&tjDestroy)>;

// As for torchvision, a file that is cut short is an error and one with stray bytes is not.
void check(const Decoder& decoder, int result) {
  if (result == 0) return;
  const std::string_view reason = tjGetErrorStr2(decoder.get());
  require(tjGetErrorCode(decoder.get()) == TJERR_WARNING && !reason.starts_with("Premature end"), reason);
}

const unsigned char* start_of(std::span<const std::byte> file) {
  return reinterpret_cast<const unsigned char*>(file.data());
}

}  // namespace

Shape jpeg_shape(std::span<const std::byte> file) {
  const Decoder decoder(tjInitDecompress(), tjDestroy);
  int width = 0;
  int height = 0;
  int sampling = 0;
  int colours = 0;
  check(decoder, tjDecompressHeader3(decoder.get(), start_of(file), file.size(), &width, &height, &sampling, &colours));
  require(width > 0 && height > 0, "it holds no image");
  return {colours == TJCS_GRAY ? 1 : 3, height, width};
}

void decode_jpeg(std::span<const std::byte> file, int64_t channels, std::span<std::byte> into) {
  const Shape shape = jpeg_shape(file);
  require((channels == 1 || channels == 3) && channels * shape[1] * shape[2] == std::ssize(into),
          "the image has another size");
  const Decoder decoder(tjInitDecompress(), tjDestroy);
  check(decoder,
        tjDecompress2(decoder.get(), start_of(file), file.size(), reinterpret_cast<unsigned char*>(into.data()), 0, 0,
                      0, channels == 1 ? TJPF_GRAY : TJPF_RGB, 0));
}

}  // namespace meshwright
