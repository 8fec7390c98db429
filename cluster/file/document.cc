#include "cluster/file/document.h"

#include <algorithm>
#include <map>
#include <optional>
#include <sstream>
#include <utility>

#include "absl/strings/ascii.h"
#include "cluster/file/text_encoding.h"
#include "cluster/file/yaml_dialect.h"
#include "yaml-cpp/eventhandler.h"
#include "yaml-cpp/exceptions.h"
#include "yaml-cpp/mark.h"
#include "yaml-cpp/parser.h"

namespace muster::cluster {
namespace {

// Builds the tree from yaml-cpp's events. Its own tree would hide duplicate
// keys and the cost of aliases. The only way to stop its parser is to throw, so
// this class throws, and ParseDocument catches.
class TreeBuilder : public YAML::EventHandler {
 public:
  struct Refusal : std::exception {
    explicit Refusal(absl::Status why) : status(std::move(why)) {}
    absl::Status status;
  };

  explicit TreeBuilder(absl::string_view origin) : origin_(origin) {}

  Node TakeRoot() { return std::move(root_); }

  void OnDocumentStart(const YAML::Mark& mark) override {
    // At a stray comma, yaml-cpp reports empty documents for ever.
    if (std::exchange(document_start_, mark.pos) == mark.pos) {
      throw Refusal(Where(mark).Error(
          "has stray punctuation outside any value; remove it"));
    }
  }
  void OnDocumentEnd() override {}

  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    Add(Start(Node::Kind::kNull, mark, ""), anchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag,
                YAML::anchor_t anchor, const std::string& value) override {
    const bool unquoted = tag == "?";
    if (unquoted && value == "None") return OnNull(mark, anchor);
    Add(Start(Node::Kind::kScalar, mark, absl::StripAsciiWhitespace(value)),
        anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    const auto target = anchors_.find(anchor);
    if (target == anchors_.end()) {
      throw Refusal(
          Where(mark).Error("an alias stands inside the value that it names"));
    }
    Charge(target->second, open_.size(), Where(mark));
    Node copy = target->second;
    copy.where = Where(mark);
    Add(std::move(copy), YAML::NullAnchor);
  }

  void OnSequenceStart(const YAML::Mark& mark, const std::string& /*tag*/,
                       YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({Start(Node::Kind::kList, mark, ""), anchor});
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/,
                  YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open_.push_back({Start(Node::Kind::kMap, mark, ""), anchor});
  }
  void OnSequenceEnd() override { Close(); }
  void OnMapEnd() override { Close(); }

 private:
  struct Container {
    Node node;
    YAML::anchor_t anchor;
    // The key whose value comes next.
    std::optional<Node> key;
    std::map<std::string, int> key_lines;
  };

  Location Where(const YAML::Mark& mark) const {
    return {origin_, mark.line + 1};
  }

  Node Start(Node::Kind kind, const YAML::Mark& mark, absl::string_view text) {
    Node node{.kind = kind, .where = Where(mark), .text = std::string(text)};
    Charge(node, open_.size(), node.where);
    return node;
  }

  // Counts `node` against the limits, before any copy of it is made.
  void Charge(const Node& node, size_t depth, const Location& where) {
    if (depth > kMaxNesting) {
      throw Refusal(where.Error("is nested more than ", kMaxNesting, " deep"));
    }
    bytes_ += node.key.size() + node.text.size();
    if (++values_ > kMaxValues || bytes_ > kMaxDocumentBytes) {
      throw Refusal(
          where.Error("holds more than ", kMaxValues,
                      " values or 1 MiB of text, with aliases expanded"));
    }
    for (const Node& child : node.children) Charge(child, depth + 1, where);
  }

  void Close() {
    Container closed = std::move(open_.back());
    open_.pop_back();
    Add(std::move(closed.node), closed.anchor);
  }

  void Add(Node node, YAML::anchor_t anchor) {
    if (anchor != YAML::NullAnchor) anchors_[anchor] = node;
    if (open_.empty()) return AddRoot(std::move(node));
    Container& parent = open_.back();
    if (parent.node.kind == Node::Kind::kMap) {
      if (!parent.key) return AddKey(std::move(node), parent);
      node.key = std::move(parent.key->text);
      node.where = parent.key->where;
      parent.key.reset();
    }
    parent.node.children.push_back(std::move(node));
  }

  void AddRoot(Node node) {
    if (node.kind == Node::Kind::kNull) return;
    if (root_.kind != Node::Kind::kNull) {
      throw Refusal(
          node.where.Error("a second document starts here; keep one document, "
                           "with all the keys in it"));
    }
    root_ = std::move(node);
  }

  static void AddKey(Node key, Container& map) {
    if (key.kind != Node::Kind::kScalar) {
      throw Refusal(key.where.Error(
          "expected a key but found ", key.Describe(),
          "; look for a doubled comma or an unfilled {{template}}"));
    }
    const auto [first, added] = map.key_lines.emplace(key.text, key.where.line);
    if (!added) {
      throw Refusal(key.where.Error("duplicate key ", Quoted(key.text),
                                    ", first on line ", first->second,
                                    "; keep one of them"));
    }
    map.key = std::move(key);
  }

  absl::string_view origin_;
  Node root_;
  std::vector<Container> open_;
  std::map<YAML::anchor_t, Node> anchors_;
  int document_start_ = -1;
  int values_ = 0;
  size_t bytes_ = 0;
};

absl::string_view AdviceFor(const std::string& message) {
  if (message == YAML::ErrorMsg::MAP_VALUE) {
    return "check the indentation, and write host:port with no space after the "
           "colon";
  }
  if (message == YAML::ErrorMsg::END_OF_MAP_FLOW ||
      message == YAML::ErrorMsg::END_OF_SEQ_FLOW) {
    return "look for a missing comma or bracket";
  }
  return "check the indentation and the quotes";
}

}  // namespace

const Node* Node::Find(absl::string_view wanted) const {
  for (const Node& child : children) {
    if (child.key == wanted && child.kind != Kind::kNull) return &child;
  }
  return nullptr;
}

absl::Status Node::CheckKeys(absl::string_view noun,
                             absl::Span<const absl::string_view> valid) const {
  if (kind != Kind::kMap && kind != Kind::kNull) {
    return where.Error("expected ", noun, "s, as in \"", valid.front(),
                       ": ...\", but found ", Describe());
  }
  for (const Node& child : children) {
    if (std::find(valid.begin(), valid.end(), child.key) == valid.end()) {
      return child.where.Error(UnknownWord(noun, child.key, valid));
    }
  }
  return absl::OkStatus();
}

absl::string_view Node::WholeNumber() const {
  const size_t point = text.find_last_not_of('0');
  const bool is_float = point != text.npos && text[point] == '.' &&
                        text.find_first_not_of("0123456789") == point;
  return absl::string_view(text).substr(0, is_float ? point : text.npos);
}

std::string Node::Describe() const {
  if (kind == Kind::kScalar) return Quoted(text);
  if (kind == Kind::kNull) return "nothing";
  return kind == Kind::kList ? "a list" : "a map";
}

absl::StatusOr<Node> ParseDocument(absl::string_view bytes,
                                   absl::string_view origin) {
  if (bytes.size() > kMaxDocumentBytes) {
    return Location{origin}.Error(
        "is larger than 1 MiB, the limit for a cluster file");
  }
  absl::StatusOr<std::string> text = DecodeText(bytes, origin);
  if (text.ok()) text = ToPlainYaml(*std::move(text), origin);
  if (!text.ok()) return text.status();

  try {
    std::istringstream stream(*text);
    YAML::Parser parser(stream);
    TreeBuilder builder(origin);
    while (parser.HandleNextDocument(builder)) {
    }
    return builder.TakeRoot();
  } catch (const TreeBuilder::Refusal& refusal) {
    return refusal.status;
  } catch (const YAML::Exception& error) {
    return Location{origin, error.mark.line + 1}.Error(
        "is not valid YAML or JSON: ", Quoted(error.msg), "; ",
        AdviceFor(error.msg));
  } catch (const std::exception& error) {
    return Location{origin}.Error("cannot be parsed: ", error.what());
  }
}

}  // namespace muster::cluster
