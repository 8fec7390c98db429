#include "client/python/native/frames.h"

#include <set>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "client/session/stack_responder.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::python {
namespace {

// For a program that compiles code without end.
constexpr size_t kMostCodes = 1 << 16;

nb::object FramesModule() { return nb::module_::import_("muster._frames"); }

std::string BytesToText(nb::handle bytes) {
  const auto text = nb::cast<nb::bytes>(bytes);
  return {text.c_str(), text.size()};
}

// What is known of the code objects that have led to calls. The GIL guards it.
class CodeTable {
 public:
  // Never destroyed, as sites point into it.
  static CodeTable& Get() {
    static auto* const table = new CodeTable();
    return *table;
  }

  CallSite FindUsers(nb::object frame) {
    for (; !frame.is_none(); frame = nb::getattr(frame, back_)) {
      auto* const raw = reinterpret_cast<PyFrameObject*>(frame.ptr());
      Code& code =
          Find(nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(raw))));
      if (code.file == nullptr) continue;
      // To find a line, Python reads the code's whole table up to it.
      const auto [line, is_new] =
          code.lines.try_emplace(nb::cast<int>(nb::getattr(frame, lasti_)));
      if (is_new) line->second = PyFrame_GetLineNumber(raw);
      return {code.file, line->second};
    }
    return {};
  }

 private:
  struct Code {
    nb::object object;                    // So that no other takes its address.
    const char* file = nullptr;           // Null unless it is the user's.
    absl::flat_hash_map<int, int> lines;  // By instruction.
  };

  // The result holds until Python code runs.
  Code& Find(const nb::object& object) {
    if (const auto known = codes_.find(object.ptr()); known != codes_.end())
      return known->second;
    const nb::object file = FramesModule().attr("users_file")(object);
    Code code{object};
    if (files_.size() < kMostCodes && !file.is_none())
      code.file = files_.insert(BytesToText(file)).first->c_str();
    // To drop code may run other code, which must find the table sound.
    if (codes_.size() >= kMostCodes) std::exchange(codes_, {}).clear();
    return codes_.try_emplace(object.ptr(), std::move(code)).first->second;
  }

  const nb::object back_ = nb::steal(PyUnicode_InternFromString("f_back"));
  const nb::object lasti_ = nb::steal(PyUnicode_InternFromString("f_lasti"));
  absl::flat_hash_map<PyObject*, Code> codes_;
  std::set<std::string> files_;
};

void ReadFrames(pthread_t thread, v1::Stack& stack) {
  const auto printable = [](nb::handle name) {
    return collectives::Printable(BytesToText(name),
                                  collectives::kMaxNameBytes);
  };
  WithGil([&] {
    try {
      for (const nb::handle frame : FramesModule().attr("frames_of")(thread)) {
        v1::Stack::Frame& added = *stack.add_frames();
        added.set_file(printable(frame[0]));
        added.set_line(nb::cast<int>(frame[1]));
        added.set_function(printable(frame[2]));
        added.set_in_library(nb::cast<bool>(frame[3]));
      }
    } catch (const nb::python_error&) {
      stack.clear_frames();  // The interpreter is exiting, or out of memory.
    }
  });
}

}  // namespace

CallSite CallersSite() {
  CodeTable& table = CodeTable::Get();
  try {
    auto* const frame = reinterpret_cast<PyObject*>(PyEval_GetFrame());
    const CallSite own =
        table.FindUsers(frame != nullptr ? nb::borrow(frame) : nb::none());
    if (own.file() != nullptr) return own;
    return table.FindUsers(FramesModule().attr("frame_in_backward")());
  } catch (const nb::python_error& error) {
    // The call must take its turn, unless the program is being interrupted.
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

void BindFrames(nb::module_& module) {
  client::SetFrameReader(ReadFrames);
  module.def("callers_site", [] {
    const std::string text = client::TextOf(CallersSite());
    return nb::bytes(text.data(), text.size());
  });
}

}  // namespace muster::python
