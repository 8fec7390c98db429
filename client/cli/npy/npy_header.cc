#include "client/cli/npy/npy_header.h"

#include <array>
#include <bit>
#include <optional>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"
#include "collectives/tensor/shape.h"

namespace muster::client {
namespace {

using collectives::Invalid;

constexpr absl::string_view kMagic = "\x93NUMPY";
// The length follows the magic string and two bytes of version.
constexpr size_t kLengthOffset = kMagic.size() + 2;
// Far more than any array that is not structured needs.
constexpr size_t kMaxTextBytes = size_t{1} << 20;

constexpr bool kLittleEndian = std::endian::native == std::endian::little;
constexpr absl::string_view kNativeOrder = kLittleEndian ? "<" : ">";
constexpr absl::string_view kSwappedOrder = kLittleEndian ? ">" : "<";

constexpr std::array<std::pair<DType, absl::string_view>, 14> kTypeCodes = {{
    {DType::kBool, "b1"},
    {DType::kInt8, "i1"},
    {DType::kInt16, "i2"},
    {DType::kInt32, "i4"},
    {DType::kInt64, "i8"},
    {DType::kUInt8, "u1"},
    {DType::kUInt16, "u2"},
    {DType::kUInt32, "u4"},
    {DType::kUInt64, "u8"},
    {DType::kFloat16, "f2"},
    {DType::kFloat32, "f4"},
    {DType::kFloat64, "f8"},
    {DType::kComplex64, "c8"},
    {DType::kComplex128, "c16"},
}};

// What an array holds, by how its type code starts.
constexpr std::array<std::pair<absl::string_view, absl::string_view>, 11>
    kRefusedCodes = {{
        {"O", "pickled Python objects"},
        {"S", "byte strings"},
        {"U", "Unicode strings"},
        {"M", "datetime64 values"},
        {"m", "timedelta64 values"},
        {"f12", "longdouble values"},
        {"f16", "longdouble values"},
        {"c24", "complex longdouble values"},
        {"c32", "complex longdouble values"},
        {"f1", "float8 values, whose format .npy does not record"},
        {"V",
         "void elements, as NumPy saves bfloat16, float8 and other added "
         "types"},
    }};

// Text from a file, made fit for a message.
std::string Quote(absl::string_view text) {
  constexpr size_t kShown = 40;
  return absl::StrCat("\"", absl::Utf8SafeCHexEscape(text.substr(0, kShown)),
                      text.size() > kShown ? "...\"" : "\"");
}

absl::Status NotNpy(absl::string_view start) {
  if (absl::StartsWith(start, "PK\x03\x04") ||
      absl::StartsWith(start, "PK\x05\x06")) {
    return Invalid(
        "it is a zip archive, such as .npz; save one array with numpy.save.");
  }
  // Protocols 2 and up give their number. Older ones open with a class's name.
  if ((start.size() > 1 && start[0] == '\x80' && start[1] >= 2 &&
       start[1] <= 5) ||
      absl::StartsWith(start, "cnumpy")) {
    return Invalid("it is a Python pickle; save the array with numpy.save.");
  }
  return Invalid("it is not a .npy file: it starts with ",
                 Quote(start.substr(0, kNpyPrefixBytes)), ".");
}

absl::Status Truncated(absl::string_view expected, size_t actual) {
  return Invalid("it is truncated: expected ", expected,
                 " bytes of header, found ", actual, ".");
}

// Format 1 has two bytes of length, and the later ones four.
size_t TextOffset(absl::string_view start) {
  return kLengthOffset + (start[kMagic.size()] == 1 ? 2 : 4);
}

absl::Status ParseDescr(absl::string_view descr, NpyHeader& header) {
  absl::string_view code = descr;
  header.swapped = absl::StartsWith(code, kSwappedOrder);
  if (code.find_first_of("<>|=") == 0) code.remove_prefix(1);
  for (const auto& [dtype, known] : kTypeCodes) {
    if (code == known) {
      header.dtype = dtype;
      return absl::OkStatus();
    }
  }
  for (const auto& [prefix, what] : kRefusedCodes) {
    if (absl::StartsWith(code, prefix)) {
      return Invalid("its dtype ", Quote(descr), " is not supported: it holds ",
                     what, ".");
    }
  }
  return Invalid("its dtype ", Quote(descr), " is unknown.");
}

// Reads the little of Python's syntax that a header needs.
class DictionaryParser {
 public:
  explicit DictionaryParser(absl::string_view text) : rest_(text) {}

  absl::Status Parse(NpyHeader& header) {
    if (!Take("{")) return Expected("a dictionary");
    while (!Take("}")) {
      MUSTER_RETURN_IF_ERROR(TakeEntry());
      if (!Take(",") && !At("}")) return Expected("a comma or a closing brace");
    }
    SkipSpace();
    if (!rest_.empty()) return Expected("nothing more");
    if (!descr_ || !fortran_order_ || !shape_) {
      return Invalid(
          "its header is malformed: it needs all of descr, fortran_order and "
          "shape.");
    }
    header.fortran_order = *fortran_order_;
    header.shape = *shape_;
    return ParseDescr(*descr_, header);
  }

 private:
  absl::Status TakeEntry() {
    const std::optional<absl::string_view> key = TakeString();
    if (!key || !Take(":")) return Expected("a key and a colon");
    if (*key == "descr") {
      if (At("[") || At("(") || At("{")) {
        return Invalid(
            "its dtype is structured, which is not supported; save each field "
            "as an array of its own.");
      }
      descr_ = TakeString();
      return descr_ ? absl::OkStatus() : Expected("a dtype");
    }
    if (*key == "fortran_order") {
      fortran_order_ = Take("True");
      return *fortran_order_ || Take("False") ? absl::OkStatus()
                                              : Expected("True or False");
    }
    if (*key == "shape") {
      shape_ = TakeShape();
      return shape_ ? absl::OkStatus() : Expected("a tuple of dimensions");
    }
    return Invalid("its header is malformed: ", Quote(*key), " is no key.");
  }

  // Python 2 may put a u before a string, and an L after an integer.
  std::optional<absl::string_view> TakeString() {
    Take("u");
    if (!At("'") && !At("\"")) return std::nullopt;
    const size_t end = rest_.find(rest_[0], 1);
    if (end == absl::string_view::npos) return std::nullopt;
    const absl::string_view value = rest_.substr(1, end - 1);
    rest_.remove_prefix(end + 1);
    return value;
  }

  std::optional<Shape> TakeShape() {
    if (!Take("(")) return std::nullopt;
    Shape shape;
    while (!Take(")")) {
      const absl::string_view digits =
          rest_.substr(0, rest_.find_first_not_of("0123456789"));
      if (!absl::SimpleAtoi(digits, &shape.emplace_back())) return std::nullopt;
      rest_.remove_prefix(digits.size());
      Take("L");
      if (!Take(",") && !At(")")) return std::nullopt;
    }
    return shape;
  }

  void SkipSpace() { rest_ = absl::StripLeadingAsciiWhitespace(rest_); }

  bool At(absl::string_view token) {
    SkipSpace();
    return absl::StartsWith(rest_, token);
  }

  bool Take(absl::string_view token) {
    SkipSpace();
    return absl::ConsumePrefix(&rest_, token);
  }

  absl::Status Expected(absl::string_view what) const {
    return Invalid("its header is malformed: expected ", what, " at ",
                   Quote(absl::StripAsciiWhitespace(rest_)), ".");
  }

  absl::string_view rest_;
  std::optional<absl::string_view> descr_;
  std::optional<bool> fortran_order_;
  std::optional<Shape> shape_;
};

}  // namespace

absl::StatusOr<size_t> NpyHeaderBytes(absl::string_view start) {
  if (start.empty()) return Invalid("it is empty.");
  if (!absl::StartsWith(kMagic, start.substr(0, kMagic.size()))) {
    return NotNpy(start);
  }
  if (start.size() < kNpyPrefixBytes) {
    return Truncated(absl::StrCat("over ", kNpyPrefixBytes), start.size());
  }
  const int major = static_cast<uint8_t>(start[kMagic.size()]);
  const int minor = static_cast<uint8_t>(start[kMagic.size() + 1]);
  if (major < 1 || major > 3 || minor != 0) {
    return Invalid("its .npy format is ", major, ".", minor,
                   "; only 1.0, 2.0 and 3.0 are supported.");
  }
  size_t length = 0;
  for (size_t i = TextOffset(start); i-- > kLengthOffset;) {
    length = length << 8 | static_cast<uint8_t>(start[i]);
  }
  if (length < 2 || length > kMaxTextBytes) {
    return Invalid("its header is malformed: it claims a length of ", length,
                   " bytes.");
  }
  return TextOffset(start) + length;
}

absl::StatusOr<NpyHeader> ParseNpyHeader(absl::string_view start) {
  MUSTER_ASSIGN_OR_RETURN(const size_t size, NpyHeaderBytes(start));
  if (start.size() < size) return Truncated(absl::StrCat(size), start.size());

  NpyHeader header;
  DictionaryParser parser(start.substr(0, size).substr(TextOffset(start)));
  MUSTER_RETURN_IF_ERROR(parser.Parse(header));
  MUSTER_ASSIGN_OR_RETURN(
      const int64_t data_bytes,
      collectives::CheckedBytes(header.dtype, header.shape));
  header.header_bytes = static_cast<int64_t>(size);
  header.data_bytes = data_bytes;
  return header;
}

absl::StatusOr<std::string> FormatNpyHeader(DType dtype, const Shape& shape) {
  absl::string_view code;
  for (const auto& [known, its_code] : kTypeCodes) {
    if (known == dtype) code = its_code;
  }
  if (code.empty()) {
    return Invalid(".npy has no form for ", NameOf(dtype),
                   "; convert it to float32.");
  }
  std::string text = absl::StrCat(
      "{'descr': '", SizeOf(dtype) == 1 ? "|" : kNativeOrder, code,
      "', 'fortran_order': False, 'shape': (", absl::StrJoin(shape, ", "),
      shape.size() == 1 ? "," : "", "), }");
  // Spaces and a newline bring the elements to a multiple of 64 bytes.
  constexpr size_t kAlignment = 64;
  const size_t unpadded = kLengthOffset + 2 + text.size() + 1;
  text.append((kAlignment - unpadded % kAlignment) % kAlignment, ' ');
  text.push_back('\n');
  // Format 1.0 has room for any shape within kMaxDimensions.
  const std::string version_and_length = {1, 0,
                                          static_cast<char>(text.size() & 0xFF),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kMagic, version_and_length, text);
}

}  // namespace muster::client
