#include "client/cli/npy/npy.h"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <complex>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "client/cli/npy/output_file.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "muster/dtype.h"
#include "muster/tensor.h"

namespace muster::client {
namespace {

namespace fs = std::filesystem;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::UnorderedElementsAre;

constexpr std::array<int32_t, 6> kCounting = {0, 1, 2, 3, 4, 5};

TensorView Counting() { return {kCounting.data(), {2, 3}}; }

std::string Fixture(const std::string& name) {
  return absl::StrCat(MUSTER_TEST_DATA, "/", name);
}

std::string Contents(const std::string& path) {
  std::ostringstream contents;
  contents << std::ifstream(path).rdbuf();
  return contents.str();
}

std::string Packed(const TensorView& view) {
  const Tensor copy = Tensor::CopyOf(view).value();
  return {reinterpret_cast<const char*>(copy.data()),
          static_cast<size_t>(copy.num_bytes())};
}

// A file of format 1, with no padding but what `text` has.
std::string Npy(const std::string& text, const std::string& data = "") {
  const std::string version_and_length = {1, 0, static_cast<char>(text.size()),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat("\x93NUMPY", version_and_length, text, data);
}

std::string Header(const std::string& descr, const std::string& shape) {
  return Npy(absl::StrCat("{'descr': ", descr,
                          ", 'fortran_order': False, 'shape': ", shape, "}\n"));
}

absl::Status Save(const std::string& path, const TensorView& tensor) {
  OutputFile file(path);
  absl::Status status = file.Prepare();
  if (status.ok()) status = WriteNpy(file, tensor);
  if (status.ok()) status = file.Close();
  if (status.ok()) status = file.Commit();
  return status;
}

absl::StatusOr<TensorView> ReadFromPipe(const std::string& bytes) {
  std::array<int, 2> ends = {};
  EXPECT_EQ(pipe(ends.data()), 0);
  EXPECT_EQ(write(ends[1], bytes.data(), bytes.size()), std::ssize(bytes));
  close(ends[1]);
  absl::StatusOr<TensorView> array = ReadNpy(absl::StrCat("/dev/fd/", ends[0]));
  close(ends[0]);
  return array;
}

void ExpectArray(const absl::StatusOr<TensorView>& actual,
                 const TensorView& expected) {
  ASSERT_TRUE(actual.ok()) << actual.status();
  EXPECT_EQ(actual->dtype(), expected.dtype());
  EXPECT_EQ(actual->shape(), expected.shape());
  EXPECT_TRUE(Packed(*actual) == Packed(expected));
}

void ExpectError(const absl::Status& status, const std::string& path,
                 const std::string& cause) {
  EXPECT_THAT(std::string(status.message()),
              AllOf(HasSubstr(path), HasSubstr(cause)));
}

class NpyTest : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(folder_.data()), nullptr); }
  void TearDown() override { fs::remove_all(folder_); }

  std::string Path(const std::string& name) const {
    return absl::StrCat(folder_, "/", name);
  }

  std::string Create(const std::string& name, const std::string& bytes) const {
    std::ofstream(Path(name)) << bytes;
    return Path(name);
  }

  std::vector<std::string> Listing() const {
    std::vector<std::string> names;
    for (const auto& entry : fs::directory_iterator(folder_)) {
      names.push_back(entry.path().filename());
    }
    return names;
  }

  // From a file and from a pipe.
  void ExpectReads(const std::string& bytes, const TensorView& expected) const {
    SCOPED_TRACE(testing::PrintToString(bytes));
    ExpectArray(ReadNpy(Create("in.npy", bytes)), expected);
    ExpectArray(ReadFromPipe(bytes), expected);
  }

  void ExpectRefuses(const std::string& bytes, const std::string& cause) const {
    SCOPED_TRACE(testing::PrintToString(bytes));
    ExpectError(ReadNpy(Create("in.npy", bytes)).status(), "in.npy", cause);
    ExpectError(ReadFromPipe(bytes).status(), "/dev/fd/", cause);
  }

 private:
  std::string folder_ = testing::TempDir() + "npy_test.XXXXXX";
};

TEST_F(NpyTest, ReadsWhatNumPyWrote) {
  for (const char* name :
       {"int32.npy", "int32_fortran_v2.npy", "int32_big_endian_v3.npy"}) {
    ExpectReads(Contents(Fixture(name)), Counting());
  }
  const std::vector<std::complex<float>> complex = {{1, 2}, {3, -4}};
  ExpectReads(Contents(Fixture("complex64_big_endian.npy")), complex);
}

TEST_F(NpyTest, ReadsEverySpellingOfAHeader) {
  for (const char* text : {
           "{'descr': '<i4', 'fortran_order': False, 'shape': (2L, 3L), }\n",
           R"({"shape":(2,3,),"fortran_order":False,"descr":"=i4"})",
           " { u'fortran_order' : False,\n u'shape': ( 2, 3 ), 'descr': u'i4' "
           "}",
       }) {
    for (size_t padding = 0; padding < 4; ++padding) {
      const std::string bytes =
          Npy(text + std::string(padding, ' '), Packed(Counting()));
      ExpectReads(bytes, Counting());
      EXPECT_EQ(reinterpret_cast<uintptr_t>(ReadFromPipe(bytes)->data()) % 4,
                0);
    }
  }
}

TEST_F(NpyTest, SaysWhyItRefusesAFile) {
  const std::string good = Contents(Fixture("int32.npy"));
  const std::pair<std::string, std::string> cases[] = {
      {"", "empty"},
      {"1,2,3\n", "not a .npy file"},
      {"PK\x03\x04 and so on", ".npz"},
      {"\x80\x04\x95 and so on", "pickle"},
      {"\x93NUMPY\x04\x01 and so on", "format is 4.1"},
      {good.substr(0, 7) + std::string(5, '\0'), "length of 0"},
      {std::string("\x93NUMPY\x02\x00\xFF\xFF\xFF\xFF", 12), "4294967295"},
      {good.substr(0, 100), "expected 128 bytes of header, found 100"},
      {good.substr(0, 140), "24 bytes of data for int32[2,3], found 12"},
      {good + good, "trailing bytes"},
      {good + "\n", "trailing bytes"},
      {Header("'|O'", "(2,)"), "pickled"},
      {Header("[('a', '<i4')]", "(2,)"), "structured"},
      {Header("'|S3'", "(2,)"), "strings"},
      {Header("'<U3'", "(2,)"), "strings"},
      {Header("'<M8[ns]'", "(2,)"), "datetime64"},
      {Header("'<m8[s]'", "(2,)"), "timedelta64"},
      {Header("'<f16'", "(2,)"), "longdouble"},
      {Header("'<c32'", "(2,)"), "longdouble"},
      {Header("'|V2'", "(2,)"), "void"},
      {Header("'<V1'", "(2,)"), "float8"},
      {Header("'<f1'", "(2,)"), "float8"},
      {Header("'<i3'", "(2,)"), "\"<i3\" is unknown"},
      {Header("4", "(2,)"), "expected a dtype"},
      {Header("'<i4'", "(-1,)"), "dimensions at \"-1"},
      {Header("'<i4'", "(2 3)"), "dimensions"},
      {Header("'<i4'", "(99999999999999999999,)"), "dimensions"},
      {Header("'<i4'", "(4294967296, 4294967296)"), "limit"},
      {Header("'<i4'", "(), 'more': 1"), "\"more\" is no key"},
      {Npy("{'descr': '<i4', 'shape': ()}"), "fortran_order"},
      {Npy("{'fortran_order': 0}"), "True or False"},
      {Npy("{'descr"), "a key"},
      {Npy("{} {}"), "nothing more"},
  };
  for (const auto& [bytes, cause] : cases) ExpectRefuses(bytes, cause);
  for (size_t size = 1; size < good.size(); ++size) {
    ExpectRefuses(good.substr(0, size), "truncated");
  }
  ExpectError(ReadNpy(Path("none")).status(), Path("none"), "No such file");
  ExpectError(ReadNpy(Path("")).status(), Path(""), "directory");
  // The size is checked first, or this would run out of memory.
  ExpectError(
      ReadNpy(Create("huge", Header("'<f8'", "(1000000000000,)"))).status(),
      "huge", "expected 8000000000000 bytes");
}

TEST_F(NpyTest, WritesTheBytesThatNumPyDoes) {
  const TensorView fortran = ReadNpy(Fixture("int32_fortran_v2.npy")).value();
  EXPECT_THAT(fortran.strides(), ElementsAre(4, 8));
  for (const TensorView& view : {Counting(), fortran}) {
    ASSERT_EQ(Save(Path("out"), view), absl::OkStatus());
    EXPECT_EQ(Contents(Path("out")), Contents(Fixture("int32.npy")));
  }
  EXPECT_THAT(Listing(), ElementsAre("out"));
}

TEST_F(NpyTest, EveryDTypeAndShapeComesBack) {
  std::vector<int32_t> values(1100 * 1200);
  std::iota(values.begin(), values.end(), 1);
  // Larger than one piece of the writer's.
  std::vector<TensorView> views = {
      TensorView(values.data(), {1100, 1200}).Transpose()};
  for (uint8_t dtype = 1; SizeOf(DType{dtype}) > 0; ++dtype) {
    if (DType{dtype} == DType::kBFloat16 || IsFloat8(DType{dtype})) continue;
    for (const Shape& shape :
         {Shape{}, Shape{5}, Shape{3, 0}, Shape{2, 3, 4}, Shape(64, 1)}) {
      views.emplace_back(values.data(), DType{dtype}, shape);
    }
  }
  for (const TensorView& view : views) {
    ASSERT_EQ(Save(Path("out"), view), absl::OkStatus());
    ExpectArray(ReadNpy(Path("out")), view);
  }
}

TEST_F(NpyTest, SaysWhyItCannotWrite) {
  Create("file", "old");
  fs::create_symlink("loop", Path("loop"));
  std::vector<std::pair<std::string, std::string>> cases = {
      {"", "empty"},
      {Path(""), "directory"},
      {Path("none/out"), "folder " + Path("none") + " (No such file"},
      {Path("file/out"), "Not a directory"},
      {Path("loop"), "symbolic link"},
  };
  fs::create_directory(Path("locked"));
  // Permissions do not bind root.
  if (geteuid() != 0) {
    fs::permissions(Path("locked"), fs::perms{0555});
    fs::permissions(Path("file"), fs::perms{0444});
    cases.emplace_back(Path("locked/out"), "Permission denied");
    cases.emplace_back(Path("file"), "Permission denied");
  }
  for (const auto& [path, cause] : cases) {
    ExpectError(CheckWritable(path), path, cause);
    ExpectError(Save(path, Counting()), path, cause);
  }
  const std::string out = Path("out");
  EXPECT_EQ(CheckWritable(out), absl::OkStatus());
  ExpectError(Save(out, {kCounting.data(), DType::kBFloat16, {2}}), out,
              "bfloat16");
  ExpectError(Save(out, {kCounting.data(), DType::kFloat8E5M2, {2}}), out,
              "float8_e5m2");
  ExpectError(Save(out, Counting().Slice(5, 0, 0)), out, "Axis 5");
  EXPECT_THAT(Listing(), UnorderedElementsAre("file", "loop", "locked"));
}

TEST_F(NpyTest, KeepsLinksAndPermissions) {
  fs::create_symlink("target", Path("link"));
  ASSERT_EQ(Save(Path("link"), Counting()), absl::OkStatus());
  fs::permissions(Path("target"), fs::perms{0660});
  ASSERT_EQ(Save(Path("link"), Counting().Transpose()), absl::OkStatus());
  EXPECT_TRUE(fs::is_symlink(Path("link")));
  EXPECT_EQ(fs::status(Path("target")).permissions(), fs::perms{0660});
  ExpectArray(ReadNpy(Path("target")), Counting().Transpose());
}

TEST_F(NpyTest, WritesDirectlyToAFifoOrAnOpenFile) {
  // More than a pipe holds at once.
  std::vector<int32_t> values(100000);
  std::iota(values.begin(), values.end(), 1);
  ASSERT_EQ(mkfifo(Path("fifo").c_str(), 0600), 0);
  EXPECT_EQ(CheckWritable(Path("fifo")), absl::OkStatus());
  std::thread writer(
      [&] { EXPECT_EQ(Save(Path("fifo"), values), absl::OkStatus()); });
  ExpectArray(ReadNpy(Path("fifo")), values);
  writer.join();
  EXPECT_TRUE(fs::is_fifo(Path("fifo")));

  const int file = open(Create("open", "").c_str(), O_WRONLY);
  const std::string path = absl::StrCat("/dev/fd/", file);
  EXPECT_EQ(Save(path, Counting()), absl::OkStatus());
  ExpectArray(ReadNpy(path), Counting());
  close(file);
}

TEST_F(NpyTest, AnOpenFileKeepsWhatItHolds) {
  const std::string log = Create("log", "earlier");
  const int file = open(log.c_str(), O_WRONLY | O_APPEND);
  EXPECT_EQ(Save(absl::StrCat("/dev/fd/", file), Counting()), absl::OkStatus());
  close(file);
  EXPECT_EQ(Save(Path("alone"), Counting()), absl::OkStatus());
  EXPECT_EQ(Contents(log), "earlier" + Contents(Path("alone")));
}

using NpyDeathTest = NpyTest;

TEST_F(NpyDeathTest, AFailedOrKilledWriteLeavesTheOldFile) {
  const std::string path = Create("out", "old");
  const auto write_past_the_size_limit = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit = {130, 130};
    setrlimit(RLIMIT_FSIZE, &limit);
    _exit(Save(path, Counting()).ok() ? 0 : 7);
  };
  EXPECT_EXIT(write_past_the_size_limit(), testing::ExitedWithCode(7), "");
  EXPECT_EQ(Contents(path), "old");
  EXPECT_THAT(Listing(), ElementsAre("out"));

  int pieces = 0;
  const auto die_midway = [&]() -> absl::Span<const std::byte> {
    if (++pieces == 2) raise(SIGKILL);
    return {Counting().data(), 24};
  };
  EXPECT_EXIT(WriteWholeFile(path, die_midway).IgnoreError(),
              testing::KilledBySignal(SIGKILL), "");
  EXPECT_EQ(Contents(path), "old");
  const int nameless = open(Path("").c_str(), O_TMPFILE | O_WRONLY, 0600);
  if (nameless >= 0) {
    close(nameless);
    EXPECT_THAT(Listing(), ElementsAre("out"));
  }
}

}  // namespace
}  // namespace muster::client
