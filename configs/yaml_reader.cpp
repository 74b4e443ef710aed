#include "configs/yaml_reader.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <fstream>
#include <utility>

#include "base/error.h"

namespace meshwright {
namespace {

// A job that pins each of 10,000 modules has a third of this size, and a third of these entries.
constexpr size_t kMostBytes = size_t{1} << 20;
constexpr int64_t kMostEntries = 100'000;
constexpr int kDeepest = 32;
// A long text counts as an entry for each so many bytes.
constexpr size_t kBytesOfEntry = 64;

class OverLimit : public YAML::ParserException {
 public:
  using ParserException::ParserException;
};

// Goes through a text before any tree is built, and measures it as if its aliases were written out.
class Inspection final : public YAML::EventHandler {
 public:
  static void check(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    for (Inspection inspection; parser.HandleNextDocument(inspection);) continue;
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  struct Extent {
    int64_t entries = 1;
    int depth = 0;
  };
  struct Open {
    YAML::anchor_t anchor = YAML::NullAnchor;
    int64_t entries_before = 0;
    int depth = 0;  // Of what it holds.
  };

  // At a comma outside any list, yaml-cpp finds one empty document after another, for ever.
  void OnDocumentStart(Mark mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "nothing can begin with this sign");
    anchors_.clear();
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark mark, YAML::anchor_t anchor) override { add(mark, anchors_[anchor] = {}); }
  void OnAlias(Mark mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) throw OverLimit(mark, "an alias stands inside the very thing that it names");
    add(mark, anchors_[anchor]);
  }
  void OnScalar(Mark mark, Text, YAML::anchor_t anchor, Text text) override {
    add(mark, anchors_[anchor] = {static_cast<int64_t>(1 + text.size() / kBytesOfEntry)});
  }
  void OnSequenceStart(Mark mark, Text, YAML::anchor_t anchor, YAML::EmitterStyle::value) override {
    open(mark, anchor);
  }
  void OnSequenceEnd() override { close(); }
  void OnMapStart(Mark mark, Text, YAML::anchor_t anchor, YAML::EmitterStyle::value) override { open(mark, anchor); }
  void OnMapEnd() override { close(); }

  void add(Mark mark, Extent extent) {
    if ((entries_ += extent.entries) > kMostEntries)
      throw OverLimit(mark,
                      concat("with its aliases written out, this has more than ", kMostEntries, " keys and values"));
    if (std::ssize(open_) + extent.depth > kDeepest)
      throw OverLimit(mark, concat("this is nested more than ", kDeepest, " deep"));
    if (!open_.empty()) open_.back().depth = std::max(open_.back().depth, extent.depth);
  }
  void open(Mark mark, YAML::anchor_t anchor) {
    add(mark, {1, 1});
    open_.push_back({anchor, entries_ - 1});
  }
  void close() {
    const Open closed = open_.back();
    open_.pop_back();
    anchors_[closed.anchor] = {entries_ - closed.entries_before, closed.depth + 1};
    if (!open_.empty()) open_.back().depth = std::max(open_.back().depth, closed.depth + 1);
  }

  int start_ = -1;
  int64_t entries_ = 0;
  std::vector<Open> open_;
  std::map<YAML::anchor_t, Extent> anchors_;
};

// Walks one YAML text, and applies each key in it.
class Reader {
 public:
  // Without `numbered`, the text is too short for line numbers to help.
  Reader(const Schema& schema, std::string text, std::string source, bool numbered)
      : schema_(schema), text_(std::move(text)), source_(std::move(source)), numbered_(numbered) {
    if (text_.starts_with("\xEF\xBB\xBF")) text_.erase(0, 3);
    // yaml-cpp does not end a line at a carriage return alone. In UTF-16, a zero byte comes next.
    for (size_t at = text_.find('\r'); at != std::string::npos; at = text_.find('\r', at + 1)) {
      if (at + 1 == text_.size() || (text_[at + 1] != '\n' && text_[at + 1] != '\0')) text_[at] = '\n';
    }
  }

  void read(const std::string& key) {
    std::vector<YAML::Node> documents;
    try {
      Inspection::check(text_);
      documents = YAML::LoadAll(text_);
    } catch (const OverLimit& error) {
      fail(place(error.mark), ": ", error.msg);
    } catch (const YAML::Exception& error) {
      fail(place(error.mark), ": this is not valid YAML: ", error.msg, invisible_cause(error.mark));
    }
    std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
    if (documents.empty()) return;
    if (documents.size() > 1)
      fail(place(documents[1].Mark()), ": a ", schema_.kind, " holds one YAML document, not several");
    const YAML::Node& root = documents[0];
    if (!key.empty()) return read_entry(key, root.Mark(), root);
    require(root.IsMap(), place(root.Mark()), ": expected keys, such as `", schema_.example, '`',
            no_break_space(root.Mark()));
    read_keys("", root);
  }

 private:
  std::string place(const YAML::Mark& mark) const { return numbered_ ? concat(source_, ':', mark.line + 1) : source_; }

  std::string line_at(const YAML::Mark& mark) const {
    std::istringstream lines(text_);
    std::string line;
    for (int number = 0; number <= mark.line; ++number) std::getline(lines, line);
    return line;
  }

  std::string no_break_space(const YAML::Mark& mark) const {
    if (line_at(mark).find("\xC2\xA0") == std::string::npos) return "";
    return concat('\n', place(mark), " has a no-break space, which YAML does not take for a space.");
  }

  std::string invisible_cause(const YAML::Mark& mark) const {
    const bool has_tab = line_at(mark).find('\t') != std::string::npos;
    return has_tab ? ". The line has a tab, but YAML is indented with spaces." : no_break_space(mark);
  }

  void read_keys(const std::string& prefix, const YAML::Node& map) {
    for (const auto& entry : map) read_entry(prefix + entry.first.Scalar(), entry.first.Mark(), entry.second);
  }

  void read_entry(const std::string& key, const YAML::Mark& mark, const YAML::Node& value) {
    try {
      const Schema::Holds holds = schema_.classify(key);
      const bool holds_keys =
          value.IsMap() ? holds != Schema::Holds::kValue : value.IsNull() && holds == Schema::Holds::kKeys;
      // The dot tells a module named `stage` from its parent's key of that name.
      const auto [first, fresh] = lines_.try_emplace(holds_keys ? key + "." : key, mark.line + 1);
      require(fresh, "the key '", key, "' is repeated. It was first set on line ", first->second, '.');
      if (!holds_keys) return schema_.apply(key, setting(key, value), place(mark));
    } catch (const Error& error) {
      const std::string cause = no_break_space(mark);
      fail(place(mark), ": ", error.what(), cause.empty() ? no_break_space(value.Mark()) : cause);
    }
    read_keys(key + ".", value);
  }

  Setting setting(const std::string& key, const YAML::Node& value) const {
    if (!value.IsSequence()) return word(key, value);
    std::vector<std::string> words;
    for (const YAML::Node& item : value) words.push_back(word(key, item));
    return words;
  }

  // The parser keeps no text for the words that mean null, so they are looked up in the source.
  std::string word(const std::string& key, const YAML::Node& node) const {
    if (node.IsScalar()) return node.Scalar();
    require(node.IsNull(), key, " holds a nested list or map where a plain value belongs. Quote it if it is text.");
    const std::string_view rest = std::string_view(text_).substr(std::min<size_t>(node.Mark().pos, text_.size()));
    const std::string_view typed = rest.substr(0, rest.find_first_of(" \t\r\n,]}"));
    require(typed == "~" || typed == "null" || typed == "Null" || typed == "NULL", key, " lacks a value");
    return std::string(typed);
  }

  const Schema& schema_;
  std::string text_;
  std::string source_;
  bool numbered_;
  std::map<std::string, int> lines_;
};

}  // namespace

void read_yaml_file(const std::filesystem::path& file, const Schema& schema) {
  std::ifstream stream(file, std::ios::binary);
  require(stream.good() && !std::filesystem::is_directory(file), "cannot read the ", schema.kind, ' ', file.string());
  std::string text(kMostBytes + 1, '\0');
  text.resize(stream.read(text.data(), std::ssize(text)).gcount());
  require(text.size() <= kMostBytes, file.string(), ": a ", schema.kind, " may have at most ", kMostBytes >> 20,
          " MiB");
  Reader(schema, std::move(text), file.string(), true).read("");
}

void read_yaml_value(const std::string& key, const std::string& text, const std::string& origin, const Schema& schema) {
  Reader(schema, text, origin, false).read(key);
}

}  // namespace meshwright
