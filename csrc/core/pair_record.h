// The record of a student's row and its teacher's, which merges as a Record does.
#pragma once

#include "core/losses/softmax.h"
#include "core/record.h"

namespace xent {

// What multiplies differences of v in each model's row (see transform.h).
template <class V>
struct Rates {
  V student;
  V teacher;
  bool are_equal;

  // Returns how z of the student moves against z of the teacher if their v move by these amounts,
  // over the student's rate.
  XENT_INLINE V difference(V of_student, V of_teacher) const {
    return of_student - of_teacher * (are_equal ? splat<V>(1) : teacher / student);
  }
};

// The records of both rows. Only the reverse KL has the third sum.
template <class StudentLoss, bool kHasCross, class V>
struct PairRecord {
  Record<StudentLoss, V> student;
  Record<Softmax, V> teacher;
  V cross;  // Σ of the student's term times the `difference` of both v − max

  static XENT_INLINE PairRecord empty() {
    return {Record<StudentLoss, V>::empty(), Record<Softmax, V>::empty(), V{}};
  }

  template <class Visit>
  XENT_INLINE void with_fields(const Visit& visit) {
    with_all_but_max([&](auto&... others)
                         XENT_INLINE_LAMBDA { visit(student.max, teacher.max, others...); });
  }

  template <class Visit>
  XENT_INLINE void with_all_but_max(const Visit& visit) {
    student.with_all_but_max([&](auto&... of_student) XENT_INLINE_LAMBDA {
      teacher.with_all_but_max([&](auto&... of_teacher) XENT_INLINE_LAMBDA {
        if constexpr (kHasCross) {
          visit(of_student..., of_teacher..., cross);
        } else {
          visit(of_student..., of_teacher...);
        }
      });
    });
  }

  XENT_INLINE void make_room_for(V of_student, V of_teacher, const Rates<V>& rates) {
    const V student_max = Math<V>::max(of_student, student.max);
    const V teacher_max = Math<V>::max(of_teacher, teacher.max);
    if constexpr (kHasCross) {
      const V shift = student.max - student_max;
      const V moved = add_term(cross, student.rest + student.peaks,
                               rates.difference(shift, teacher.max - teacher_max));
      cross = add_term(V{}, Math<V>::exp(shift, rates.student), moved);
    }
    student.rebase(student_max, rates.student);
    teacher.rebase(teacher_max, rates.teacher);
  }

  XENT_INLINE void merge(PairRecord other, const Rates<V>& rates) {
    make_room_for(other.student.max, other.teacher.max, rates);
    other.make_room_for(student.max, teacher.max, rates);
    add_sums(other);
  }

  XENT_INLINE void add_sums(const PairRecord& other) {
    student.add_sums(other.student);
    teacher.add_sums(other.teacher);
    cross += other.cross;
  }

  template <class Group>
  XENT_INLINE void merge_across(const Group& group, const Rates<V>& rates) {
    make_room_for(group.max(student.max), group.max(teacher.max), rates);
    add_sums_across(group);
  }

  template <class Group>
  XENT_INLINE void add_sums_across(const Group& group) {
    student.add_sums_across(group);
    teacher.add_sums_across(group);
    if constexpr (kHasCross) group.sum(cross);
  }
};

}  // namespace xent
