#include "cluster/file/cluster_file.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "cluster/spec/device.h"

namespace muster::cluster {
namespace {

using ::testing::HasSubstr;
using Cases = std::initializer_list<std::pair<std::string, std::string>>;

constexpr char kYaml[] =
    "name: vision\ncluster:\n  worker:\n    - a:1\n    - b:2\n";

ClusterSpec Vision() {
  return {.name = "vision",
          .workers = {{{"worker", 0}, {"a", 1}}, {{"worker", 1}, {"b", 2}}}};
}

// A result as text, so that one table can hold both values and errors.
template <typename T>
std::string Show(const absl::StatusOr<T>& result) {
  if (!result.ok()) return result.status().ToString();
  if constexpr (std::is_same_v<T, int>) {
    return absl::StrCat("=", *result, ";");
  } else if constexpr (std::is_same_v<T, ClusterSpec>) {
    return FormatClusterFile(*result);
  } else {
    return absl::StrCat("=", result->ToString(), ";");
  }
}

std::string Parsed(const std::string& text) {
  return Show(ParseClusterFile(text, "f"));
}

void ExpectErrors(Cases cases) {
  for (const auto& [text, error] : cases) {
    SCOPED_TRACE(text.substr(0, 200));
    const absl::StatusOr<ClusterSpec> spec = ParseClusterFile(text, "f");
    EXPECT_EQ(spec.status().code(), absl::StatusCode::kInvalidArgument);
    EXPECT_THAT(Show(spec), HasSubstr(error));
  }
}

std::string Repeat(absl::string_view text, int times) {
  std::string result;
  for (int i = 0; i < times; ++i) absl::StrAppend(&result, text);
  return result;
}

std::string Utf16(const std::u16string& text, bool big_endian) {
  std::string bytes;
  for (const char16_t unit : text) {
    bytes += static_cast<char>(big_endian ? unit >> 8 : unit);
    bytes += static_cast<char>(big_endian ? unit : unit >> 8);
  }
  return bytes;
}

TEST(Address, Parses) {
  for (const auto& [text, expected] : Cases{
           {" Node-A.example:7070 ", "=node-a.example:7070;"},
           {"grpc://a:1", "=a:1;"},
           {"[0:0::1]:2222", "=[::1]:2222;"},
           {"10.0.0.7:65535", "=10.0.0.7:65535;"},
           {"::1:2222", "in brackets, as in [::1]:2222"},
           {"[::1]", "has no port"},
           {"[a]:1", "no valid IPv6"},
           {"a:", "has no port"},
           {":1", "has no host"},
           {"", "is empty"},
           {"a:0", "from 1 to 65535"},
           {"a:65536", "from 1 to 65535"},
           {"a:+1", "from 1 to 65535"},
           {"10.0.0.256:1", "not a valid IPv4"},
           {"http://a:1", "scheme"},
           {"a:1,b:1", "item of a list"},
           {"a :1", "holds a space"},
           {"a..b:1", "invalid host name"},
       }) {
    EXPECT_THAT(Show(Address::Parse(text)), HasSubstr(expected)) << text;
  }
}

TEST(Address, KnowsLoopback) {
  for (const char* host :
       {"localhost", "127.0.0.1", "127.3.2.1", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE((Address{host, 1}.IsLoopback())) << host;
  }
  for (const char* host :
       {"127.example.com", "localhost.example.com", "0.0.0.0", "::", "::2"}) {
    EXPECT_FALSE((Address{host, 1}.IsLoopback())) << host;
  }
}

TEST(Spec, FindsItself) {
  ClusterSpec spec = Vision();
  for (const auto& [flag, expected] : Cases{
           {"worker:1", "=1;"},
           {"/job:worker/task:1", "=1;"},
           {"/job:worker/replica:0/task:0", "=0;"},
           {"", "pass --task with one of worker:0, worker:1"},
           {"chief",
            "chief:0 is not in the cluster; the workers are worker:0, "
            "worker:1"},
           {"ps:0", "outside the group"},
           {"worker", "is not a task"},
           {"worker:-1", "is not a task"},
           {"1", "is not a task"},
       }) {
    EXPECT_THAT(Show(spec.FindSelf(flag)), HasSubstr(expected)) << flag;
  }
  spec.task = Task{"worker", 1};
  EXPECT_EQ(Show(spec.FindSelf("")), "=1;");
  EXPECT_EQ(Show(spec.FindSelf("worker:0")), "=0;");
  spec.task.reset();
  spec.workers.pop_back();
  EXPECT_EQ(Show(spec.FindSelf("")), "=0;");
}

TEST(Spec, FingerprintCoversWhatDaemonsShare) {
  // Daemons of different releases compare this value.
  EXPECT_EQ(Vision().Fingerprint(), 0x85403b92458afb15U);
  std::vector<ClusterSpec> specs(6, Vision());
  specs[0].devices = 3;
  specs[0].task = Task{"worker", 1};
  specs[0].tuning.inline_bytes = 0;
  EXPECT_EQ(specs[0].Fingerprint(), Vision().Fingerprint());
  specs[1].name = "speech";
  std::swap(specs[2].workers[0].address, specs[2].workers[1].address);
  specs[3].resolver = Address{"r", 3};
  specs[4].heartbeat_timeout = absl::Seconds(6);
  specs[5].etcd = {{{"e", 2379}}};
  std::set<uint64_t> distinct;
  for (const ClusterSpec& spec : specs) distinct.insert(spec.Fingerprint());
  EXPECT_EQ(distinct.size(), specs.size());
}

TEST(Device, ParsesListsAndNames) {
  for (const auto& [text, expected] : Cases{
           {"4", "=4;"},
           {"CPU:1, /device:CPU:0", "=2;"},
           {"0", "1 to 256 devices, not 0"},
           {"257", "1 to 256 devices, not 257"},
           {"cpu:0,cpu:0", "cpu:0 twice"},
           {"cpu:0,cpu:2", "leaves out cpu:1"},
           {"0,1", "must be a count"},
           {"GPU:3, cuda:1, cpu:0", "=cpu:0,gpu:1,gpu:3;"},
           {"gpu:1,/device:GPU:1", "gpu:1 twice"},
           {"gpu", "must be a count"},
           {"cpu:0,tpu:0", "UNIMPLEMENTED"},
       }) {
    const absl::StatusOr<Devices> devices = Devices::Parse(text);
    EXPECT_THAT(devices.ok() ? "=" + devices->ToString() + ";"
                             : devices.status().ToString(),
                HasSubstr(expected))
        << text;
  }
  const Task task{"worker", 1};
  EXPECT_EQ(FullDeviceName(task, 2),
            "/job:worker/replica:0/task:1/device:CPU:2");
  EXPECT_EQ(ShortDeviceName(task, 2), "worker:1 CPU:2");
  for (const auto& [text, expected] : Cases{
           {"1", "=1;"},
           {"cpu:0", "=0;"},
           {"/device:CPU:1", "=1;"},
           {FullDeviceName(task, 2), "=2;"},
           {FullDeviceName({"worker", 0}, 2), "worker:1 has no device"},
           {"3", "=3;"},
           {"GPU:5", "=3;"},
           {"4", "it has cpu:0 to cpu:2, gpu:5"},
           {"cpu:3", "it has cpu:0 to cpu:2, gpu:5"},
           {"-1", "it has cpu:0 to cpu:2"},
           {"", "it has cpu:0 to cpu:2"},
           {"GPU:0", "has no device"},
           {"TPU:0", "UNIMPLEMENTED"},
       }) {
    EXPECT_THAT(Show(ParseDevice(text, task, {3, {5}})), HasSubstr(expected))
        << text;
  }
}

TEST(ClusterFile, ReadsEveryKeyAndWritesItBack) {
  const ClusterSpec expected{
      .name = "caf\u00e9 \"#1\" \\",
      .workers = {{{"chief", 0}, {"c", 3}},
                  {{"worker", 0}, {"2001:db8::1", 1}}},
      .resolver = Address{"r", 4},
      .task = Task{"ps", 1},
      .devices = {2, {1}},
      .heartbeat_timeout = absl::Milliseconds(90500),
      .tuning = {.segment_bytes = 65536, .inline_bytes = 0},
      .security = {"my certs", "/t", "/e", true, {"1000", "@staff"}}};
  const auto spec = ParseClusterFile(R"(
name: café "#1" \
cluster:
  worker: ["[2001:db8::1]:1"]
  ps: [p:1, p:2]
  chief: c:3
resolver: r:4
task: {type: ps, index: 1}
devices: [cpu:0, cpu:1, gpu:1]
heartbeat_timeout: 90.5
tuning: {segment_bytes: 64 KiB, inline_bytes: 0}
security:
  tls_dir: my certs
  token_file: /t
  etcd_tls_dir: /e
  insecure: yes
  socket_users: [1000, "@staff"]
)",
                                     "f");
  ASSERT_TRUE(spec.ok()) << spec.status();
  EXPECT_TRUE(*spec == expected) << Show(spec);
  const auto again = ParseClusterFile(FormatClusterFile(expected), "f");
  EXPECT_TRUE(again.ok() && *again == expected) << Show(again);
}

TEST(ClusterFile, ReadsTfConfigAndUnits) {
  const std::string yaml = kYaml;
  for (const auto& [text, expected] : Cases{
           {yaml + R"(task: {"type": "worker", "index": "1"})",
            "{type: worker, index: 1}"},
           {yaml + "task: {type: Worker, index: 0}",
            "{type: worker, index: 0}"},
           {yaml + "heartbeat_timeout: 2e-1", "heartbeat_timeout: 200ms\n"},
           {R"({"name": "\ud83d\ude80!", "cluster": {"worker": "a:1"}})",
            "\U0001F680!"},
           {yaml + "task: worker:1", "{type: worker, index: 1}"},
           {yaml + "task: {type: worker, index: 1.0}\ndevices: 20.00",
            "index: 1}\ndevices: 20\n"},
           {yaml + "task: {type: evaluator, index: 0}",
            "{type: evaluator, index: 0}"},
           {yaml + "  master: [m:1]",
            "cluster:\n  master:\n    - \"m:1\"\n  worker:"},
           {yaml + "heartbeat_timeout: 200ms", "heartbeat_timeout: 200ms\n"},
           {yaml + "heartbeat_timeout: 1 h", "heartbeat_timeout: 1h\n"},
           {yaml + "tuning: {segment_bytes: 65536.0}",
            "segment_bytes: 65536\n"},
           {yaml + "tuning: {inline_bytes: 1MiB}", "inline_bytes: 1048576\n"},
           {yaml + "devices: cpu:0,cpu:1,cpu:2", "devices: 3\n"},
           {"cluster: {worker: [127.0.0.1:1, 127.0.0.2:1]}", "\"127.0.0.2:1\""},
           {"name: caf\xE9\ncluster: {worker: a:1}", "caf\u00e9"},
           {Utf16(u"name: \U0001F680\ncluster: {worker: a:1}", true),
            "\U0001F680"},
       }) {
    EXPECT_THAT(Parsed(text), HasSubstr(expected)) << text;
  }
}

TEST(ClusterFile, GivesOneResultHoweverItWasSaved) {
  const std::string yaml = kYaml;
  const std::u16string wide(yaml.begin(), yaml.end());
  for (
      const std::string& text : std::initializer_list<std::string>{
          yaml,
          "\xEF\xBB\xBF" + yaml,
          Utf16(u"\uFEFF" + wide, false),
          Utf16(u"\uFEFF" + wide, true),
          Utf16(wide, false),
          absl::StrReplaceAll(yaml, {{"\n", "\r\n"}}),
          absl::StrReplaceAll(yaml, {{"\n", "\r"}}),
          absl::StrReplaceAll(yaml, {{" ", "\u00A0"}, {"\n", "\u200B\n"}}),
          absl::StrReplaceAll(yaml, {{"\n", "\t# it's [odd\n\t\n"}}),
          "---\n" + yaml + "---\n",
          yaml +
              "  ps: {7: p:1}\n  evaluator: []\ntask: {}\nresolver:\ntuning:\n",
          "job: &w [a:1, grpc://b:2]\nname: vision\ncluster: {worker: *w}",
          R"({"name":"vision","cluster":{"worker":{"1":"b:2","0":" A:1 "}}})",
          "// it's\n{\n\t\"name\": \"vision\", /* \"a\n */\n\t\"cluster\": {\n"
          "\t\t\"worker\": [\"grpc://a:1\", // one\n\"b:2\",],\n\t},\n}\n",
          "{'name': 'vision', 'cluster': {'worker': ('a:1', 'b:2')}, 'task': "
          "None}",
          R"({"name": "vision", "cluster": {"worker": ["a:1", "b:2"]}, "rpc_layer": "grpc",
               "environment": "cloud", "session_master": "", "task": {"trial": "1", "cloud": "x"},
               "job": {"args": ["gs:\/\/b/*", "\ud83d\ude80"]}})",
      }) {
    EXPECT_EQ(Parsed(text), FormatClusterFile(Vision())) << text;
  }
}

TEST(ClusterFile, NullGivesAKeysDefault) {
  for (const char* more :
       {"name: null", "devices: ~", "devices:", "heartbeat_timeout: None",
        "resolver: null", "security: null", "task: {type: null, index: null}",
        "tuning: {segment_bytes: null, inline_bytes: null}",
        "security: {tls_dir: null, token_file: null, "
        "insecure: null, socket_users: null}",
        "  chief: null\n  master: null\n  ps: null"}) {
    const std::string text = "cluster:\n  worker: a:1\n";
    EXPECT_EQ(Parsed(text + more), Parsed(text)) << more;
  }
}

TEST(ClusterFile, ErrorsShowWordsAsTheyWereWritten) {
  ExpectErrors({
      {"d\u00e9lai: 5", "unknown key \"d\u00e9lai\""},
      {"d\xE9lai: 5", "unknown key \"d\u00e9lai\""},
      {"cluster: {l'\u540d: a:1}", "unknown job \"l'\u540d\""},
      {"x" + Repeat("\u00e9", 60) + ": 1", "\u00e9\u00e9...\""},
      // These would reorder a terminal's text, or control it.
      {R"("a\u202ez": 1)", R"("a\xe2\x80\xaez")"},
      {R"("a\u009bz": 1)", R"("a\xc2\x9bz")"},
  });
}

TEST(ClusterFile, ExplainsBadText) {
  const std::string yaml = kYaml;
  ExpectErrors({
      {"", "f: is empty"},
      {"# nothing\n", "f: is empty"},
      {"a:1\nb:1\n", "f:1: expected keys"},
      {yaml + "---\n" + yaml, "f:7: a second document"},
      {"{cluster: {worker: a:1}}, {devices: 2}", "stray punctuation"},
      {yaml + "name: x", "f:6: duplicate key \"name\", first on line 1"},
      {"cluster:\n\tworker: a:1", "f:2: YAML cannot be indented with tabs"},
      {"cluster:\n  worker: [a:1,\n b:1",
       "f:2: the \"[\" here is never closed"},
      {"cluster:\n  worker: \"a:70", "f:2: the quote here is never closed"},
      {"```yaml\n" + yaml + "```", "f:1: holds a Markdown fence"},
      {"{} /* a", "the comment here is never closed"},
      {"{\u201Ccluster\u201D: {}}", "curly quotes"},
      {R"({"cluster": {"worker": ["a:1" "b:1"]}})", "missing comma"},
      {"cluster: {worker: {{ hosts }}}", "template"},
      {yaml + "\x01", "f:6: holds the control character"},
      {"\xFF\xFE"
       "a",
       "broken UTF-16"},
      {yaml + "    - [::1]:2222", "f:6: YAML reads brackets as a list"},
      {"cluster: {worker: [[::1]:2222]}", "in quotes: \"[::1]:2222\""},
      {yaml + "    - node-a: 7070", "remove the space: \"node-a:7070\""},
      {"cluster: {worker: [node-a: 7070]}", "remove the space"},
      {"cluster:\n  worker:\n    node-a: 7070", "f:3: YAML reads"},
      {"cluster:\n  worker: node-a: 7070", "no space after the colon"},
  });
}

TEST(ClusterFile, ExplainsBadClusters) {
  const std::string yaml = kYaml;
  ExpectErrors({
      {"{}", "has no \"cluster\" key"},
      {R"({"sparseCluster": {"worker": {"1": "a:1"}}})", "lacks the full list"},
      {yaml + "devcies: 2",
       "f:6: unknown key \"devcies\"; did you mean \"devices\"?"},
      {yaml + "heartbeat: 2", "did you mean \"heartbeat_timeout\"?"},
      {yaml + "tuning:\n  segment_byte: 32",
       "f:7: unknown key \"segment_byte\""},
      {yaml + "task: {type: worker, idnex: 1}", "did you mean \"index\"?"},
      {"cluster: {workers: [a:1]}",
       "unknown job \"workers\"; did you mean \"worker\"?"},
      {"cluster: [a:1]", "expected jobs"},
      {"cluster: {ps: [a:1]}", "lists 0 workers"},
      {"cluster: {chief: a:1, worker: }", "job worker has no addresses"},
      {"cluster: {chief: [a:1, b:1]}", "both be the chief"},
      {"cluster: {chief: a:1, master: b:1}", "both be the chief"},
      {"cluster: {worker: {0: a:1, 2: b:1}}", "worker:1 is missing"},
      {"cluster: {worker: {0: a:1, 00: b:1}}", "worker:0 is listed twice"},
      {yaml + "    - c", "f:6: address \"c\" has no port"},
      {yaml + "    - 0.0.0.0:1", "wildcard"},
      {yaml + "    - A:1",
       "f:6: worker:0 (a:1) and worker:2 (a:1) have the same address"},
      {yaml + "resolver: b:2", "the resolver (b:2) have the same address"},
      {"cluster: {worker: [localhost:1, 127.0.0.1:1]}", "the same address"},
      {yaml + "    - localhost:3",
       "f:6: worker:2 (localhost:3) is on loopback"},
      {yaml + "resolver: 127.0.0.1:3", "is on loopback"},
      {yaml + "task: {type: chief, index: 0}",
       "the workers are worker:0, worker:1"},
      {yaml + "task: {type: worker, index: -1}",
       "worker:-1 is not in the cluster"},
      {yaml + "task: {type: worker, index: 2}", "f:6: task worker:2 is not in"},
      {yaml + "task: {type: worker, index: one}", "whole number"},
      {yaml + "task: {type: worker, index: 0.50}", "whole number"},
      {yaml + "task: {type: '', index: 0}", "unknown task type \"\". Valid"},
      {yaml + "task: {type: worker}", "needs an index"},
      {yaml + "task: {index: 1}", "needs a type"},
      {yaml + "task: {type: wroker, index: 1}", "did you mean \"worker\"?"},
      {yaml + "  ps: p:1\ntask: ps:1", "start at 0 and end at 0"},
      {yaml + "devices: {}", "not a map"},
      {yaml + "devcies: null", "unknown key"},
      {yaml + "devices: [4]", "devices must be a count"},
      {yaml + "devices: 0", "f:6: a worker has 1 to 256 devices"},
      {yaml + "heartbeat_timeout: 199ms", "from 200ms to 1h"},
      {yaml + "heartbeat_timeout: 5000", "from 200ms to 1h"},
      {yaml + "heartbeat_timeout: nan", "from 200ms to 1h"},
      {yaml + "heartbeat_timeout: soon", "from 200ms to 1h"},
      {yaml + "tuning: {segment_bytes: 15}", "from 16 to 1MiB"},
      {yaml + "tuning: {inline_bytes: 1025KiB}", "from 0 to 1MiB"},
      {yaml + "tuning: {inline_bytes: 64KB}", "KiB or MiB"},
      {yaml + "tuning: {fan_out: 1}", "from 2 to 1024"},
      {yaml + "etcd: [e: 2379]", "no space after the colon"},
      {yaml + "etcd: 0.0.0.0:2379", "name etcd's host"},
      {yaml + "etcd: e:2379\nresolver: r:1", "remove \"resolver\""},
      {yaml + "security: {token: hush}", "did you mean \"token_file\"?"},
      {yaml + "security: {insecure: maybe}", "true or false"},
      {yaml + "security:\n  tls_dir: ''", "f:7: tls_dir must be one line"},
      {yaml + "security: {socket_users: [[a]]}", "not a list"},
      {"name: \"a\\nb\"\ncluster: {worker: a:1}", "name must be one line"},
  });
}

TEST(ClusterFile, HoldsItsLimits) {
  std::string largest = "cluster:\n  worker:\n";
  for (int i = 1; i <= kMaxWorkers; ++i)
    absl::StrAppend(&largest, "  - a:", i, "\n");
  EXPECT_THAT(Parsed(largest), HasSubstr("\"a:1024\""));

  std::string bomb = "job:\n- &a0 [x, x]\n";
  for (int i = 0; i < 60; ++i) {
    absl::StrAppend(&bomb, "- &a", i + 1, " [*a", i, ", *a", i, "]\n");
  }
  ExpectErrors({
      {largest + "  - b:1", "lists 1025 workers"},
      {std::string((1 << 20) + 1, ' '), "larger than 1 MiB"},
      {std::string(1 << 20, '['), "nested more than 32 deep"},
      {Repeat("- ", 100000), "nested more than 32 deep"},
      {"[" + Repeat("a,", 400000) + "]", "more than 20000 values"},
      {bomb, "with aliases expanded"},
      {"[&a " + Repeat("x", 100000) + Repeat(", *a", 20) + "]",
       "with aliases expanded"},
      {"job: &a [*a]", "an alias stands inside"},
  });
}

}  // namespace
}  // namespace muster::cluster
