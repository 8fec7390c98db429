#include "collectives/cpu/step.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "collectives/kernels/identity.h"

namespace muster::collectives {
namespace {

bool IsProducedHere(const GroupView& view, const Block& block) {
  if (block.source != kAll) return view.IsLocal(block.source);
  return view.local().ranks.front() < block.operands || block.home == view.self;
}

// Whether these float32 values may travel as `narrow`. float16 rounds 65520 to
// infinity. bfloat16 has float32's range, but to round a value near its end
// could carry a finite sum past it.
bool FitIn(DType narrow, const std::byte* floats, int64_t count) {
  const auto most =
      std::bit_cast<uint32_t>(narrow == DType::kFloat16 ? 65519.0F : 0x1p96F);
  // Magnitudes are in the order of their bits, and one that is too large sets
  // the top bit of the difference.
  uint32_t differences = 0;
  const auto add = [&](int64_t index) {
    uint32_t bits = 0;
    std::memcpy(&bits, floats + index * sizeof(bits), sizeof(bits));
    differences |= most - (bits & 0x7FFFFFFF);
  };
  // Compilers vectorise a loop of a fixed length.
  constexpr int64_t kBatch = 256;
  int64_t done = 0;
  for (; done + kBatch <= count; done += kBatch) {
    for (int64_t i = 0; i < kBatch; ++i) add(done + i);
  }
  for (; done < count; ++done) add(done);
  return differences >> 31 == 0;
}

}  // namespace

bool Step::IsNeeded(const GroupView& view, const Block& block,
                    const Role& role) {
  return IsProducedHere(view, block) || role.copy_from != kNobody;
}

Step::Step(const GroupView& view, const Call& call, const Pass& pass,
           const Block& block, const Role& role, int64_t begin, int64_t end)
    : view_(view),
      call_(call),
      pass_(pass),
      block_(block),
      role_(role),
      begin_(begin),
      length_(end - begin),
      must_produce_(IsProducedHere(view, block)),
      must_relay_(role.copy_from != kNobody) {
  if (!must_produce_) return;
  const Layout input =
      block.from.Slice(begin * pass.input_unit(), end * pass.input_unit());
  if (input.size() == 0) return;  // All padding.
  absl::Span<const Call::LocalParticipant> sources =
      ParticipantsOf(block.source);
  if (block.source == kAll)
    sources = sources.first(block.CountOperands(view.local().ranks));
  for (const Call::LocalParticipant& participant : sources)
    inputs_.push_back(participant.buffers->ReadInput(input));
}

bool Step::Accept(int worker, Segment::Form form, Bytes bytes) {
  // A segment whose values are too large to compress comes as it is.
  const auto holds = [&](int64_t unit) {
    return bytes.size() == length_ * WireUnit(unit) ||
           bytes.size() == length_ * unit;
  };
  if (form == Segment::Form::kFinal) {
    if (!must_relay_ || result_ || worker != role_.copy_from ||
        !holds(pass_.output_unit())) {
      return false;
    }
    result_ = std::move(bytes);
    return true;
  }
  const bool widened = form == Segment::Form::kAccumulator;
  const int64_t unit = widened ? pass_.partial_unit() : pass_.input_unit();
  const auto place = std::partition_point(
      partials_.begin(), partials_.end(),
      [worker](const Operand& other) { return other.worker < worker; });
  if (!must_produce_ || !holds(unit) ||
      std::count(role_.combine_from.begin(), role_.combine_from.end(),
                 worker) == 0 ||
      (place != partials_.end() && place->worker == worker)) {
    return false;
  }
  partials_.insert(place, {worker, widened, Expand(std::move(bytes))});
  return true;
}

bool Step::awaits_input() const {
  return std::any_of(inputs_.begin(), inputs_.end(),
                     [](const CallBuffers::PendingInput& input) {
                       return !input->has_value();
                     });
}

int64_t Step::Run(Sender send) {
  int64_t units = 0;
  if (must_produce_ && partials_.size() == role_.combine_from.size() &&
      !awaits_input()) {
    if (pass_.kernel == nullptr) {
      Move(send);
    } else {
      Reduce(send);
    }
    inputs_.clear();
    partials_.clear();
    must_produce_ = false;
    units += length_;
  }
  if (must_relay_ && result_) {
    Distribute(*result_, send);
    result_.reset();
    must_relay_ = false;
    units += length_;
  }
  return units * pass_.output_unit();
}

absl::Span<const Call::LocalParticipant> Step::ParticipantsOf(int rank) const {
  if (rank == kAll) return call_.participants;
  if (!view_.IsLocal(rank)) return {};
  return {&call_.participants[view_.LocalOf(rank)], 1};
}

Layout Step::OutputLayout() const {
  return block_.to.Slice(begin_ * pass_.output_unit(),
                         (begin_ + length_) * pass_.output_unit());
}

int64_t Step::WireUnit(int64_t unit) const {
  return pass_.codec == nullptr ? unit : SizeOf(pass_.codec->output);
}

Bytes Step::Compress(Bytes floats) const {
  if (pass_.codec == nullptr) return floats;
  floats = floats.Flatten();
  if (!FitIn(pass_.codec->output, floats.data(), length_)) return floats;
  Buffer narrow = Buffer::Allocate(length_ * SizeOf(pass_.codec->output));
  pass_.codec->finish(floats.data(), narrow.data, length_, 1);
  return std::move(narrow).Seal();
}

Bytes Step::Expand(Bytes narrow) const {
  if (pass_.codec == nullptr ||
      narrow.size() != length_ * SizeOf(pass_.codec->output)) {
    return narrow;
  }
  Buffer floats = Buffer::Allocate(length_ * SizeOf(pass_.codec->accumulator));
  pass_.codec->widen(narrow.Flatten().data(), floats.data, length_);
  return std::move(floats).Seal();
}

void Step::Move(Sender send) {
  Bytes bytes = inputs_.empty() ? Bytes() : **inputs_.front();
  if (bytes.size() < length_) {
    Buffer padded = Buffer::Allocate(length_);
    bytes.CopyTo(padded.data);
    std::memset(padded.data + bytes.size(), 0, length_ - bytes.size());
    bytes = std::move(padded).Seal();
  }
  Distribute(bytes, send);
}

void Step::Reduce(Sender send) {
  Operands operands = std::move(partials_);
  auto place = std::partition_point(
      operands.begin(), operands.end(),
      [this](const Operand& other) { return other.worker < view_.self; });
  for (const CallBuffers::PendingInput& input : inputs_) {
    place = operands.insert(place, {view_.self, false, **input}) + 1;
  }
  if (operands.empty())
    operands.push_back(
        {.bytes = Identities(pass_.kernel->input, pass_.op, length_)});

  if (role_.combine_to == kNobody) {
    Conclude(operands, send);
  } else if (operands.size() == 1) {
    // Nothing has been added to it, so it travels unwidened and uncopied.
    send(role_.combine_to, Segment::Form::kInput,
         Compress(operands.front().bytes));
  } else {
    Buffer partial = Buffer::Allocate(length_ * pass_.partial_unit());
    FoldPartial(*pass_.kernel, operands, length_, partial.data);
    send(role_.combine_to, Segment::Form::kAccumulator,
         Compress(std::move(partial).Seal()));
  }
}

void Step::Conclude(const Operands& operands, Sender send) {
  const Layout output = OutputLayout();
  const absl::Span<const Call::LocalParticipant> targets =
      ParticipantsOf(block_.target);
  if (targets.empty() || pass_.codec != nullptr) {
    Buffer result = Buffer::Allocate(output.size());
    FoldFinal(*pass_.kernel, operands, length_, block_.operands, {result.data});
    // Local replicas get the compressed result too, so that all have the same
    // bits.
    return Distribute(Compress(std::move(result).Seal()), send);
  }

  // The result takes the place of a target's input where it can. The first
  // target always has a place, from which those that have none get a copy.
  absl::InlinedVector<Bytes, 8> results;
  absl::InlinedVector<std::byte*, 8> places;
  for (const Call::LocalParticipant& participant : targets) {
    const size_t local = &participant - call_.participants.data();
    std::optional<Buffer> place;
    if (local < inputs_.size() && (*inputs_[local])->size() == output.size())
      place = participant.buffers->Reclaim(**inputs_[local]);
    if (!place && places.empty()) place = participant.buffers->Reserve(output);
    if (place) places.push_back(place->data);
    results.push_back(place ? std::move(*place).Seal() : results.front());
  }
  FoldFinal(*pass_.kernel, operands, length_, block_.operands, places);
  for (size_t i = 0; i < targets.size(); ++i)
    targets[i].buffers->WriteOutput(output, results[i]);
  SendOn(results.front(), send);
}

void Step::Distribute(const Bytes& result, Sender send) {
  const Layout output = OutputLayout();
  const absl::Span<const Call::LocalParticipant> targets =
      ParticipantsOf(block_.target);
  if (output.size() > 0 && !targets.empty()) {
    const Bytes trimmed = Expand(result).Slice(0, output.size());
    for (const Call::LocalParticipant& participant : targets)
      participant.buffers->WriteOutput(output, trimmed);
  }
  SendOn(result, send);
}

void Step::SendOn(const Bytes& result, Sender send) const {
  for (const int worker : role_.copy_to) {
    send(worker, Segment::Form::kFinal, result);
  }
}

}  // namespace muster::collectives
