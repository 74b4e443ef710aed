#include "ir/text.h"

#include <algorithm>
#include <array>
#include <cctype>

namespace meshwright {
namespace {

constexpr std::array kReductionNames = {"sum", "max", "min"};

bool is_in_word(char letter) { return std::isalnum(static_cast<unsigned char>(letter)) != 0 || letter == '_'; }

}  // namespace

void TextWriter::space() {
  if (!text_.empty() && text_.back() != '\n' && text_.back() != ' ') text_ += ' ';
}

// The fewest digits that give the same number, in a form that no integer has.
void TextWriter::value(double number) {
  std::array<char, 32> digits{};
  const std::string_view text(digits.data(), std::to_chars(digits.begin(), digits.end(), number).ptr);
  raw(text);
  if (text.find_first_of(".en") == std::string_view::npos) raw(".0");
}

void TextWriter::value(const std::string& text) {
  text_ += '"';
  for (const char letter : text) {
    if (letter == '"' || letter == '\\' || letter == '\n') text_ += '\\';
    text_ += letter == '\n' ? 'n' : letter;
  }
  text_ += '"';
}

void TextWriter::value(const Sbp& state) { raw(concat(state)); }

void TextWriter::value(const Mesh& mesh) {
  value(mesh.axes);
  if (mesh.first != 0) raw("@"), value(mesh.first);
}

void TextWriter::value(const TensorType& type) { raw(concat(type)); }

void TextReader::skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r"), rest_.size())); }

bool TextReader::next_line() {
  for (skip_spaces(); rest_.starts_with('#') || rest_.starts_with('\n'); skip_spaces(), ++line_)
    rest_.remove_prefix(std::min(rest_.find('\n'), rest_.size() - 1) + 1);
  return !rest_.empty();
}

void TextReader::end_line() {
  if (!is_next("\n") && !is_next("#") && !rest_.empty()) refuse("the end of the line");
}

bool TextReader::is_next(std::string_view text) {
  skip_spaces();
  if (!rest_.starts_with(text)) return false;
  return rest_.size() == text.size() || !is_in_word(text.back()) || !is_in_word(rest_[text.size()]);
}

bool TextReader::take(std::string_view text) {
  if (!is_next(text)) return false;
  rest_.remove_prefix(text.size());
  return true;
}

std::string_view TextReader::name() {
  skip_spaces();
  auto belongs = [](char letter) {
    return is_in_word(letter) || std::string_view(":.+-").find(letter) != std::string_view::npos;
  };
  const std::string_view found(rest_.begin(), std::ranges::find_if_not(rest_, belongs));
  if (found.empty()) refuse("a name");
  rest_.remove_prefix(found.size());
  return found;
}

void TextReader::refuse(std::string_view wanted) const {
  fail("line ", line_, ": expected ", wanted, " before '", rest_.substr(0, std::min<size_t>(rest_.find('\n'), 40)),
       "'");
}

size_t TextReader::one_of(std::span<const char* const> names) {
  const auto found = std::ranges::find_if(names, [&](const char* each) { return take(each); });
  if (found == names.end()) refuse(concat("one of ", join(names)));
  return found - names.begin();
}

void TextReader::value(std::string& text) {
  expect("\"");
  for (text.clear(); !rest_.starts_with('"'); rest_.remove_prefix(1)) {
    const bool escaped = rest_.starts_with('\\');
    if (escaped) rest_.remove_prefix(1);
    if (rest_.empty() || rest_[0] == '\n') refuse("a closing quote");
    text += escaped && rest_[0] == 'n' ? '\n' : rest_[0];
  }
  rest_.remove_prefix(1);
}

void TextReader::value(Sbp& state) {
  if (take("B")) return void(state = Sbp::broadcast());
  if (take("P(")) {
    state = Sbp::partial(static_cast<Reduction>(one_of(kReductionNames)));
  } else if (take("On(")) {
    state = Sbp::only_on(read<int>());
  } else {
    expect("S(");
    const int dim = read<int>();
    expect(":");
    state = Sbp::split(dim, 1, read<int64_t>());
    if (rest_.starts_with('x')) {
      rest_.remove_prefix(1);
      state = Sbp::split(dim, state.extent, read<int64_t>());
    }
  }
  expect(")");
}

void TextReader::value(Mesh& mesh) {
  value(mesh.axes);
  mesh.first = take("@") ? read<int>() : 0;
}

void TextReader::value(TensorType& type) {
  for (int number = 0; number <= UINT8_MAX; ++number) {
    type.dtype = static_cast<DType>(number);
    if (is_known(type.dtype) && take(concat(type.dtype))) return value(type.shape);
  }
  refuse("a type, such as f32[4,8]");
}

}  // namespace meshwright
