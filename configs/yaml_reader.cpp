#include "configs/yaml_reader.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/yaml.h>

#include <fstream>
#include <utility>

#include "ir/error.h"

namespace meshwright {
namespace {

// At a comma outside any list, yaml-cpp finds one empty document after another, for ever.
class StandstillGuard final : public YAML::EventHandler {
 public:
  static void check(const std::string& text) {
    std::istringstream stream(text);
    YAML::Parser parser(stream);
    for (StandstillGuard guard; parser.HandleNextDocument(guard);) continue;
  }

 private:
  using Mark = const YAML::Mark&;
  using Text = const std::string&;

  void OnDocumentStart(Mark mark) override {
    if (std::exchange(start_, mark.pos) == mark.pos)
      throw YAML::ParserException(mark, "nothing can begin with this sign");
  }
  void OnDocumentEnd() override {}
  void OnNull(Mark, YAML::anchor_t) override {}
  void OnAlias(Mark, YAML::anchor_t) override {}
  void OnScalar(Mark, Text, YAML::anchor_t, Text) override {}
  void OnSequenceStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnSequenceEnd() override {}
  void OnMapStart(Mark, Text, YAML::anchor_t, YAML::EmitterStyle::value) override {}
  void OnMapEnd() override {}

  int start_ = -1;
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
      StandstillGuard::check(text_);
      documents = YAML::LoadAll(text_);
    } catch (const YAML::Exception& error) {
      fail(place(error.mark), ": this is not valid YAML: ", error.msg, invisible_cause(error.mark));
    }
    std::erase_if(documents, [](const YAML::Node& document) { return document.IsNull(); });
    if (documents.empty()) return;
    if (documents.size() > 1)
      fail(place(documents[1].Mark()), ": a ", schema_.kind, " holds one YAML document, not several");
    const YAML::Node& root = documents[0];
    if (!key.empty()) return read_entry(key, root.Mark(), root);
    require(root.IsMap(), place(root.Mark()), ": expected keys, such as `", schema_.example, '`');
    read_keys("", root);
  }

 private:
  std::string place(const YAML::Mark& mark) const { return numbered_ ? concat(source_, ':', mark.line + 1) : source_; }

  const char* invisible_cause(const YAML::Mark& mark) const {
    std::istringstream lines(text_);
    std::string line;
    for (int number = 0; number <= mark.line; ++number) std::getline(lines, line);
    if (line.find('\t') != std::string::npos) return ". The line has a tab, but YAML is indented with spaces.";
    return line.find("\xC2\xA0") == std::string::npos ? "" : ". The line has a no-break space.";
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
      fail(place(mark), ": ", error.what());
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
  Reader(schema, std::string(std::istreambuf_iterator<char>(stream), {}), file.string(), true).read("");
}

void read_yaml_value(const std::string& key, const std::string& text, const std::string& origin, const Schema& schema) {
  Reader(schema, text, origin, false).read(key);
}

}  // namespace meshwright
