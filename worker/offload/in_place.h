#pragma once

#include "comm/files/user_file.h"

namespace meshwright {

// A rank's piece of a matrix that stays in a user's file: a run of its rows, and of each a run of bytes.
struct InPlace {
  UserFile file;
  int64_t start = 0;      // Of the piece, in the file.
  int64_t row_bytes = 0;  // Of the piece.
  int64_t stride = 0;     // The bytes of a whole row.
  int64_t rows = 0;

  // These take offsets in the piece.
  int64_t in_file(int64_t offset) const { return start + offset / row_bytes * stride + offset % row_bytes; }
  void read(int64_t offset, std::span<std::byte> into) const;
  // After any reading.
  void require_unchanged() const;
};

}  // namespace meshwright
